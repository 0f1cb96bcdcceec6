"""The supervisor is the parent of a worker that runs under Landlock, or unconfined.

It runs under kernelopt's own interpreter, and imports only the standard library. It logs nothing,
because its output is the worker's log, whose last line is reported as the cause of a crash.
"""
