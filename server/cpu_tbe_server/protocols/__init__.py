"""Wire formats over the service. `app.py` joins the routes of `v1` and `v2`, which share the plumbing in `http`."""
