"""Reads other people's training logs. Whatever it assumes it says, and where in doubt it stops."""
