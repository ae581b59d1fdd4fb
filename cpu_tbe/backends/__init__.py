"""Where a snapshot's rows are kept: in memory, on SSD or in shards. `choose.open_store` decides."""
