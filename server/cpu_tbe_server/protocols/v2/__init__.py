"""The Open Inference Protocol. Only `routes.py` knows HTTP, so another transport can use the rest."""
