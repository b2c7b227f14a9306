"""`watch` and `check_run`: the user's own two training loops. Start at `check.py`."""
