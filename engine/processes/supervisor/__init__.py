"""The parent process of a worker that runs without namespaces: under Landlock, or unconfined.

It runs under kernelopt's own interpreter, and imports only the standard library.
"""
