"""A causal transformer that reads "a b =" and answers at the last position."""
