"""The compiler's one form of a model: typed tensors with symbolic shapes, for a single row of a batch."""
