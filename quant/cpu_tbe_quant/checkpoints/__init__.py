"""A checkpoint as named tensors, and the readers of each file type."""
