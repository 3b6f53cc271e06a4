"""The run record, the milestones read off its trace, and the store."""
