"""The only code that knows TransformerLens or transformers: it rolls rows out, or runs them teacher-forced."""
