"""What the attention rules share: reading its spellings, and building its forms."""
