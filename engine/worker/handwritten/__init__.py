"""Describes the launches of hand-written kernels, and replays them with and without edits."""
