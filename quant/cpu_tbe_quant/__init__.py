"""From a checkpoint to a snapshot: importers, the config, the choice of formats, and proof of what it cost."""
