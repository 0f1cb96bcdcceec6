"""Runs inside a user's command, and records its kernel launches and compiled models."""
