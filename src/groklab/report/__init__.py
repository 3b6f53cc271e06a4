"""What people look at: terminal tables, figures and reports."""
