"""This package runs the ordinary search on KernelBench, and keeps one CSV row per problem."""
