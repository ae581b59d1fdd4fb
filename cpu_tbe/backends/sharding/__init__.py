"""Tables split over shards, in this process or in Ray actors. docs/sharding.md describes them."""
