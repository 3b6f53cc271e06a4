"""Config in, trace out. Only the modules that train import JAX."""
