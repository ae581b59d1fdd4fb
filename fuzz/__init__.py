"""Fuzz targets for every parser in cpu-tbe. `python -m fuzz --help` runs them under atheris."""
