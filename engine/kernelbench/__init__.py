"""Runs the ordinary search over a KernelBench checkout, and keeps one row for each problem."""
