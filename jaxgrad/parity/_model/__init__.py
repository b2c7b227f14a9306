"""`check_model`: a whole model, with the layer and the line of each fault. Start at `check.py`."""
