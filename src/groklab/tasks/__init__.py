"""Task tables and their seeded splits."""
