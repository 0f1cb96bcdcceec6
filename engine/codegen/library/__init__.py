"""Triton kernels that take a library call over, for `library-calls: compete`.

`surroundings` reads the launches on either side of the call. Each other module offers plans for
one kind of call: the arithmetic is in `templates/`, and `tile` writes the kernel around it.
"""
