"""Persistent state: tables in a database, and files named by their content."""
