"""Turning torch's schedulers into schedules, and moving them on afterwards."""
