"""Executes the scheduler's output on one device."""
