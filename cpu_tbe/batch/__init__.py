"""Scoring files: readers, writers, metrics, and the runners for one machine and for Ray."""
