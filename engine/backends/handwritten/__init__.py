"""Hand-written kernels: recorded from a command, edited in the user's own files, and gated."""
