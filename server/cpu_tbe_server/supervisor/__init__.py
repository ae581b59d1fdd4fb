"""The processes of a server: starting, watching and stopping them. Start at `run.py`."""
