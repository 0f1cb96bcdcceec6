"""Wraps what the worker runs on: the GPU, its memory, Triton's interpreter, the user's files."""
