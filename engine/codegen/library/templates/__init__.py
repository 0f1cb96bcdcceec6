"""Jit functions that are read as text, and copied into the plans that use them."""
