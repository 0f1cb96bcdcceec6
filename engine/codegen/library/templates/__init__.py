"""Jit functions that are read as text, and copied into the plans that use them.

A function's text, with its name and docstring, is hashed into the id of each such plan.
"""
