"""Reads, fingerprints and removes the edits that kernelopt has written into users' files.

An edit is a faster launch behind a guard, which admits only the arguments, the GPU and the code
that were verified. For a Helion kernel, the guard is a decorator called a pin.
"""
