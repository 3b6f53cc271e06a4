"""A plain PyTorch loop, for a module or an optimiser of the user's own."""
