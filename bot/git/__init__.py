"""This package reads and writes local git repositories, and knows nothing of GitHub."""
