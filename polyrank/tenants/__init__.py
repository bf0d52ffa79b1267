"""Who is asking: tenants, their keys, their quotas, and with whom they share cached work."""
