"""The optimisers, each for JAX and for PyTorch. Neither is imported until one is built."""
