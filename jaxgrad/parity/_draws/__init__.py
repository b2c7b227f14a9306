"""Handing torch's random draws to JAX. Start at `replay.py`."""
