"""Widens a winner's guard from the recorded row count to a range that has been verified."""
