"""Recordings: their fields, their file format, and the command that compares two."""
