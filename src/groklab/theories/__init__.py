"""Predictors of the grokking step: what they may see, how they are fitted, and how scored."""
