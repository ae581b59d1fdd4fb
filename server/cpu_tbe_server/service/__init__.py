"""What a server does, whatever the transport. Start at `request.py`, then read `inference.py`."""
