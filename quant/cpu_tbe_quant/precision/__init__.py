"""Choosing formats, by scoring the model as it was trained beside quantized copies of it."""
