"""Fuzz targets for every parser in cpu-tbe. `python -m tests.fuzz --help` runs them under atheris."""
