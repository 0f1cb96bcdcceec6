"""These failures end a command with one message and a known exit code."""


class KerneloptError(Exception):
    exit_code = 3


class BadInput(KerneloptError):
    """The user can fix this: it is a path, a ref, a config key or a model that raises."""

    exit_code = 2


class CouldNotRun(KerneloptError):
    """The machine or a service is at fault, so nothing was decided."""
