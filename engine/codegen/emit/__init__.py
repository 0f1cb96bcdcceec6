"""Writes stages as Triton kernels, and collects their launches into a plan."""
