"""Grids of configs, and training them on worker processes."""
