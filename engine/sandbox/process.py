"""What to start, and the handle to it once it runs."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kernelopt.engine.errors import BadInput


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
        """The exit status, negative for a signal, or None while it runs."""

    def kill(self) -> None:
        """End it and all that it started, and wait for that."""


class LocalProcess:
    def __init__(self, words: Sequence[str], env: Mapping[str, str], command: Command) -> None:
        with command.log.open("ab") as log:
            try:
                self._process = subprocess.Popen(
                    words,
                    env=env,
                    cwd=command.cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except OSError as error:
                raise BadInput(
                    f"cannot run {error.filename or words[0]}: {error.strerror}"
                ) from error
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.poll()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()


def exit_status(relayed: int) -> int:
    """A sandbox's first process relays its child's death by a signal as 128 plus the number."""
    return 128 - relayed if 128 < relayed < 128 + signal.NSIG else relayed
