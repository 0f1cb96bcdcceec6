"""Helion kernels. The worker imports `questions`, so nothing else may be imported here."""
