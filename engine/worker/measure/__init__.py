"""Compares a candidate with its baseline and with float64, and times both."""
