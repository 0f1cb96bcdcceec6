"""Swaps verified kernels into `torch.compile`. kernelopt copies these files unchanged.

Inductor loads every compiled graph as a Python wrapper that allocates buffers and
launches kernels. The runtime hooks that load, finds the windows of launches whose guard
an entry names, and edits those lines. Inductor's caches keep the stock source. On any
mismatch the compiler's own kernels run.
"""
