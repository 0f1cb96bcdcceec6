"""Reads and writes a run's files: the checkout, run directory, journal and tuning cache."""
