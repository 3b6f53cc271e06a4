"""Predictors that are learnt from the corpus: one from a config, and one from a curve."""
