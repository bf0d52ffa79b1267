"""Reads the folders that PEFT saves."""
