"""The HTTP server, and the live models that it holds."""
