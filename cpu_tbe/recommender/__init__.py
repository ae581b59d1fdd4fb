"""A recommender: a catalogue of items, with a model that retrieves, a model that ranks, or both."""
