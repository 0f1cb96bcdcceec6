"""The data types, the worker's protocol and small utilities, on the standard library alone."""
