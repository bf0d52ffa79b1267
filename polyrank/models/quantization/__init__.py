"""Reads quantised checkpoints."""
