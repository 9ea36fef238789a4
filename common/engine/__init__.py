"""Loading a model and running it. Nothing else knows TransformerLens."""
