"""Scoring files: jobs that can resume, metrics, and the engines for one machine and for Ray."""

from cpu_tbe.batch.mapper import BatchScorer

__all__ = ["BatchScorer"]
