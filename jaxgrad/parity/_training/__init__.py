"""`check_training`: a loss and an optimizer, in a plain loop. Start at `check.py`."""
