"""Lists the checkout's files that a command's Python processes import or open to read.

It runs at the start of each of those processes, so it imports nothing of kernelopt.
"""

import os
import sys
from pathlib import Path
from typing import Any

_PATH_POSITIONS = {"open": 0, "import": 1, "ctypes.dlopen": 0}  # the last two load native code


def install(listing: str, roots: list[Path]) -> None:
    """Append each path to the file `listing`, from its root, with a NUL after it."""
    seen: set[Path] = set()

    def audit(event: str, args: tuple[Any, ...]) -> None:
        name = args[_PATH_POSITIONS[event]] if event in _PATH_POSITIONS else None
        if not isinstance(name, str | bytes | os.PathLike):
            return
        if (path := Path(os.path.abspath(os.fsdecode(name)))) in seen:  # noqa: PTH100
            return
        seen.add(path)  # what it wrote first and read afterwards is no input
        is_output = event == "open" and args[2] & (os.O_WRONLY | os.O_TRUNC)
        if not is_output and (root := next(filter(path.is_relative_to, roots), None)):
            with Path(listing).open("ab") as file:
                file.write(os.fsencode(path.relative_to(root)) + b"\0")

    seen.add(Path(listing))
    sys.addaudithook(audit)
