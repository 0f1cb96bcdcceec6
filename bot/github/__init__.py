"""This package talks to GitHub or Gitea, through the REST API and through git."""
