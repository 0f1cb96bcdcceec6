"""A backend finds the sites of one kind of target, and writes winners into the checkout."""
