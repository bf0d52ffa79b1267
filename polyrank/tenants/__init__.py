"""Tenants, their keys and quotas, and the rules for which of them share cached work."""
