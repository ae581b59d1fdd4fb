"""model.toml, and the vocabulary files that it names."""
