"""Starts and confines worker processes, and sends them requests."""
