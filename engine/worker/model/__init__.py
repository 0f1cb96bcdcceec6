"""Builds and calls a user's whole model, alone or paired with a candidate."""
