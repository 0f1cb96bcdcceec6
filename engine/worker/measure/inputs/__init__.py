"""Generates the inputs and upstream gradients on which the gates check a candidate."""
