"""`check_optimizer`: two optimizers on the same gradients. Start at `check.py`."""
