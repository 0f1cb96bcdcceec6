"""The sites, proposers and edits of `@triton.jit` kernels."""
