"""Text that people write: delimited tables, and arithmetic."""
