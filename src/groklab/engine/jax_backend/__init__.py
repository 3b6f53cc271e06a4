"""Compiled training with JAX, through the native kernel where it serves."""
