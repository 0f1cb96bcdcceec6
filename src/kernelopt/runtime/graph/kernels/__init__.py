"""Each module here holds the Triton kernels of one rule, and no host code."""
