"""Compiles kernels without a GPU, and reads from their IR what gate 1 needs to know."""
