"""Captures the launches of a model compiled by Inductor, and replays its regions alone."""
