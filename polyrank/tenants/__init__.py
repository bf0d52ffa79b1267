"""Who a request belongs to, and with whom it shares work."""
