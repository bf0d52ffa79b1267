"""The names and versions of adapters."""
