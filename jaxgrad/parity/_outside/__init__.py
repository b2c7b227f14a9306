"""The state that a port keeps outside its arguments. Start at `isolated.py`."""
