"""From a checkpoint to a snapshot: readers, the config, the choice of formats, and proof of what it cost."""
