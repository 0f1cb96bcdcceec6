"""A small compiler: reads Inductor's kernels back into loops, fuses them, and writes them anew.

`lift` gives stores of values over axes, with no blocks or masks. `fuse` and `rewrites` change what
is computed where, `tiling` maps axes onto programs and blocks, and `emit` writes Triton.
"""
