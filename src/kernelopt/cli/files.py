"""The files that a command is given, and the patch that it gives back."""

import shlex
from pathlib import Path

from kernelopt.cli import shared
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Job, Result
from kernelopt.engine.store.rundir import RunDirectory


def python_file(name: str) -> Path:
    file = Path(name).expanduser().resolve()
    if file.is_dir():
        raise BadInput(f"{name} is a folder, not a file")
    if not file.is_file():
        if name.endswith(".py"):
            raise BadInput(f"{name} does not exist")
        raise BadInput(f"{name!r} does not exist: give the path of a .py file")
    if file.suffix != ".py":
        raise BadInput(f"{name} is not a Python file")
    return file


def say_how_to_apply(job: Job, result: Result, directory: RunDirectory) -> None:
    if result.patch_sha256:
        apply = shlex.join(["git", "-C", job.root, "apply", str(directory.diff)])
        shared.progress(f"to use the patch: {apply}")
