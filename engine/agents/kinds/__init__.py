"""A `Subject` for each kind of target."""
