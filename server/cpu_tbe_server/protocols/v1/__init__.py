"""The API under /v1: raw values in, and everything that changes a model."""
