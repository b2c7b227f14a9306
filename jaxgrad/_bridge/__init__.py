"""What `port` and `parity` share: tensors, names, layer types, and the pairing of two models."""
