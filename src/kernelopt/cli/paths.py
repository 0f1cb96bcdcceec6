"""These functions resolve the files and run directories that a command is given."""

import argparse
import os
import shlex
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.processes.workspace import default_cache
from kernelopt.engine.store.rundir import RunDirectory


def resolve_python_file(name: str) -> Path:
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


def join_command(words: Sequence[str], root: Path, here: Path) -> str:
    """Return the shell line that does from `root` what these words do in the folder `here`."""
    line = words[0] if len(words) == 1 else shlex.join(words)
    if not line.strip():
        raise BadInput("the command after -- is empty")
    if words[0].endswith(".py") and Path(words[0]).is_file() and not shutil.which(words[0]):
        raise BadInput(f"{words[0]} is not a program: give -- python {line}")
    if here != root:
        line = f"cd {shlex.quote(os.path.relpath(here, root))} && {line}"
    return line


def create_run_directory(args: argparse.Namespace) -> RunDirectory:
    if args.out is None:
        runs = default_cache().with_name("runs")
        runs.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=runs)
        return RunDirectory(Path(folder).absolute())
    out = Path(args.out).expanduser().absolute()
    try:
        out.mkdir(parents=True, exist_ok=True)
        occupied = any(out.iterdir())
    except OSError as error:
        raise BadInput(f"cannot use {out} as a folder for --out: {error.strerror}") from None
    if occupied:
        raise BadInput(f"{out} is not empty: give --out a new folder")
    return RunDirectory(out)


def resume_run_directory(args: argparse.Namespace) -> RunDirectory:
    if args.out:
        raise BadInput("--resume goes on in the run's own directory, so --out has no place")
    return open_run_directory(args.resume)


def open_run_directory(path: Path) -> RunDirectory:
    directory = RunDirectory(path.absolute())
    if not directory.started:
        raise BadInput(f"{directory.path} is not a run directory: it has no job.json")
    return directory
