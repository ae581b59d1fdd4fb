"""HTTP plumbing, for any route: connections, reading a request, sending its reply, and the OpenAPI document."""
