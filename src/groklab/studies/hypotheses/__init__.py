"""From runs to a statistic, and from a statistic to a verdict."""
