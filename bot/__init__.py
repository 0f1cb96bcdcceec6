"""The bot holds all that knows git and GitHub. It sees the engine as a run directory."""
