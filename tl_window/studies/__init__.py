"""The paper's other measurements. Each chooses some requests or rows, and reduces what comes back to a result."""
