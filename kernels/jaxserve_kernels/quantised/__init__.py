"""Products with quantised weights: their one form, XLA's version, and a Pallas kernel for few rows."""
