"""What can be learned about a repository's models by reading its code, and running none."""
