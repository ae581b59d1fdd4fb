"""The SSD tier: a table that stays in its snapshot's file, behind a set-associative LRU cache of rows."""

from cpu_tbe.backends.ssd.settings import SSD, parse_storage

__all__ = ["SSD", "parse_storage"]
