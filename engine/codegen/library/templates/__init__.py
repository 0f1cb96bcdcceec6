"""Jit functions that are read as text, and copied into the plans that use them.

A parameter in capitals is a constant. Only a function that is launched has to mark it
as `tl.constexpr`. A function's docstring opens its file in a user's repository, so it
says what the function computes. Its text is hashed into the id of each plan.
"""
