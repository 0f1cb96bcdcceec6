"""Carries the agents' questions to an OpenAI-compatible endpoint, or to files, and back."""
