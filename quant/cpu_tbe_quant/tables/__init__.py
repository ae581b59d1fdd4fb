"""A checkpoint's tables, their keys, and quantizing them."""
