"""This package compares each target of a change with the same target at the merge base."""
