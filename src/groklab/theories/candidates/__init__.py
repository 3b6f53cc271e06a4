"""The candidate theories. Each module lists its own in THEORIES."""
