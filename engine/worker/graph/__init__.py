"""Finds what the rules for graph rewrites match in a model, and runs each match alone."""
