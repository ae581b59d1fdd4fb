"""The server: a `service` that knows no transport, the `protocols` over it, and the `supervisor` that runs both."""
