"""Discovery finds a repository's models and kernels by reading its code, and runs none of it."""
