"""This package turns a finished run into a follow-up pull request, a comment and a check."""
