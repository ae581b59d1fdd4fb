"""Scoring files: readers, writers, metrics, and the engines for one machine and for Ray."""

from cpu_tbe.batch.mapper import BatchScorer

__all__ = ["BatchScorer"]
