"""This package runs one job on a GPU machine. The Action and the service both use it."""
