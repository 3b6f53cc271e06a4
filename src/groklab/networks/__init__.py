"""A network at one step of a run, and what can be measured on it."""
