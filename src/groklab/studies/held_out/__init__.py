"""Testing a frozen theory on runs that it never saw."""
