"""Commitments, made while their runs do not exist."""
