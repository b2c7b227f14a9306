"""Reading and writing checkpoints. Start at `reading.py` and `writing.py`."""
