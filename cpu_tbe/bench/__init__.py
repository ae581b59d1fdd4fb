"""Benchmarks on synthetic tables. Each checks its results, then times us and the peer in one run."""
