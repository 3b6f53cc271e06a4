"""From runs to a theory's constants."""
