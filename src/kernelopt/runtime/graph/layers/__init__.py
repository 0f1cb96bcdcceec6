"""What the rules for linear layers share: reading them, and their one operator."""
