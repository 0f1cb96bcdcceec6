"""Everything that knows about git and GitHub. It sees the engine as a run directory."""
