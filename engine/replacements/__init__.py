"""The replacement folder in a user's repository: its manifest, and its activation."""
