"""Protocols, locks, hypothesis tests and verdicts."""
