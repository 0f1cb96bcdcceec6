"""Triton kernels for a transformer block, written the way most are: a program for each row."""
