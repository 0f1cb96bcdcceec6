"""What the engine asks of a supervisor."""

from typing import NamedTuple


class Policy(NamedTuple):
    """What a worker may reach under Landlock. All paths are real ones, without links."""

    abi: int  # Landlock's version
    readable: list[str]
    writable: list[str]
    devices: list[str]
    hidden: list[str]  # inside what is readable
    max_processes: int  # threads included
    max_bytes: int  # of memory
