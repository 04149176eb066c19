"""Which tensors and sites a model has."""
