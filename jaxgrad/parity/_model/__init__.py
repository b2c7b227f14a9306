"""`check_model`: a whole model, and then its layers one by one. Start at `check.py`."""
