"""Benchmarks of routing between replicas, real and simulated."""
