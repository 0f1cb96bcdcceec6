"""This package runs one side of a comparison. Each side has a process of its own."""
