"""Passes that fuse stages, or rewrite a stage without changing what it computes."""
