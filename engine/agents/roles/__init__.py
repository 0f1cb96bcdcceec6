"""Each module is one agent. Its texts and its reply's fields are part of the request."""
