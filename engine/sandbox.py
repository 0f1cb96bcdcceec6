"""Starts a worker process that holds no secrets."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kernelopt.engine.errors import BadInput
from kernelopt.engine.types import Host

INHERITED = ("PATH", "HOME", "LANG", "LD_LIBRARY_PATH", "PYTHONPATH", "CC", "CXX", "HF_HOME")
INHERITED_PREFIXES = ("CUDA_", "NVIDIA_", "TORCH", "PYTORCH_", "TRITON_", "OMP_", "OPENBLAS_")


@dataclass(frozen=True)
class Command:
    """What to run under the host's interpreter. Paths mean the same inside a sandbox."""

    arguments: tuple[str, ...]  # after the interpreter
    env: Mapping[str, str]  # on top of what is inherited
    cwd: Path
    readable: tuple[Path, ...]
    writable: tuple[Path, ...]
    log: Path  # receives stdout and stderr
    wrapper: tuple[str, ...] = ()  # before the interpreter, such as compute-sanitizer


class Process(Protocol):
    def poll(self) -> int | None:
        """The exit status, or None while it runs."""

    def kill(self) -> None:
        """End it and all that it started, and wait for that."""


class _LocalProcess:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    def poll(self) -> int | None:
        return self._process.poll()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def start(host: Host, command: Command) -> Process:
    python = host.python or sys.executable
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name in INHERITED or name.startswith(INHERITED_PREFIXES)
    }
    with command.log.open("ab") as log:
        try:
            process = subprocess.Popen(
                [*command.wrapper, python, *command.arguments],
                env={**inherited, **command.env},
                cwd=command.cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except (FileNotFoundError, PermissionError) as error:
            raise BadInput(f"cannot run the interpreter {python}: {error.strerror}") from error
    return _LocalProcess(process)
