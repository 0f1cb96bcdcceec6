"""Finds faster GPU kernels for a pull request and ships only the verified ones."""

__version__ = "0.1.0"
