"""The HTTP server: wire formats, routes, keys and metrics. No inference logic."""
