"""Triton kernels that replace a cuBLAS, cuDNN or attention call, for `library-calls: compete`.

`rules` lists the rules. `call_site` reads the prologue and the epilogue around the call. The
arithmetic is in `templates/`, and `tile` writes the kernel that calls it and stores the epilogue.
"""
