"""The models. Only their arithmetic imports JAX, so that planning a sweep does not."""
