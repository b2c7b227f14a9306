"""Pairing the tensors of two models. Start at `matcher.py`."""
