"""A fitted theory's answer for one config."""
