"""A catalogue: items by key with raw columns, the changes to them, and filters over them."""
