"""What is done with finished runs: comparing them, and exporting their weights."""
