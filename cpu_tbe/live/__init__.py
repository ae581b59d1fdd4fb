"""A model that changes while it is served: durable updates, refresh, roll-back, export and replication."""
