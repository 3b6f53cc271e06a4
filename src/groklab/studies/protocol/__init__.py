"""study.toml, and the folder that holds it."""
