"""Tables split over shards, in this process or in Ray actors. docs/guides/scale.md describes them."""
