"""A model: tables and features, the transforms from raw columns, and an optional dense head."""
