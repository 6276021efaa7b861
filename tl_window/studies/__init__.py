"""The paper's other measurements. Each is a choice of rows for the engine, and a reduction."""
