"""The models as pure JAX functions, each with its fold."""
