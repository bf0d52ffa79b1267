"""Adapters: from a PEFT folder to rows in the device pool."""
