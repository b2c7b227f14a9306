"""Carrying an optimizer to JAX in mid-run, and back. Start at `resume.py` and `hand_back.py`."""
