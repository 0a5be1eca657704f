"""The files that annotation tools write, turned into ordinary rows."""
