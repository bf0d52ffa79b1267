"""Starts a model on one device or several, and connects the ranks of tensor and pipeline parallelism."""
