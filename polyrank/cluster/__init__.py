"""Replicas on Ray Serve, behind one API. Only `router`, `replica`, `gateway` and `deploy` import Ray."""
