"""Verified kernels that stand in for some of torch.compile's own.

manifest.json says when each one applies and how it is launched. When you package your code,
include that file. To undo, delete this folder and the line that names it.
"""
