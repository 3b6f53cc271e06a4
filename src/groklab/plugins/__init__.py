"""A user's own code: its identity, its keywords, and how it is loaded and sent to workers."""
