"""The search for faster kernels. It decides; the worker process measures."""
