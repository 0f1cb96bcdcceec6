"""Checks the files that a command is given."""

from pathlib import Path

from kernelopt.engine.errors import BadInput


def python_file(name: str) -> Path:
    file = Path(name).expanduser().resolve()
    if not file.is_file():
        raise BadInput(
            f"{name} is a folder, not a file" if file.is_dir() else f"{name} does not exist"
        )
    if file.suffix != ".py":
        raise BadInput(f"{name} is not a Python file")
    return file
