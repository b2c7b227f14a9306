"""`check`: a function and its derivatives. Start at `check.py`."""
