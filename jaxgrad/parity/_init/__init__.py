"""`check_init`: whether two fresh models draw their weights alike. Start at `check.py`."""
