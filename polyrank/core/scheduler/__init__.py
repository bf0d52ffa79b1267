"""Continuous batching: decides what each step computes. It handles no tensors."""
