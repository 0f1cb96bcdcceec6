"""Describes a command to start, and controls its process once it runs."""

import abc
import contextlib
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import kernelopt
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.sandbox.watchdog import Watchdog
from kernelopt.engine.processes.supervisor.ruleset import Policy
from kernelopt.engine.processes.supervisor.tree import PAGE_BYTES

log = logging.getLogger(__name__)

_DEFAULT_MEMORY_SHARE = 0.9
_POLL_S = 0.05
_SUPERVISE = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from kernelopt.engine.processes.supervisor.main import main; main()"
)


@dataclass(frozen=True)
class Command:
    """A command runs under the host's interpreter. Its paths mean the same inside a sandbox."""

    arguments: tuple[str, ...]  # after the interpreter
    env: Mapping[str, str]  # on top of what is inherited
    cwd: Path
    readable: tuple[Path, ...]
    writable: tuple[Path, ...]
    log: Path  # receives stdout and stderr
    wrapper: tuple[str, ...] = ()  # before the interpreter, such as compute-sanitizer
    data: tuple[Path, ...] = ()  # readable too, but too large to search for dotfiles
    withheld: tuple[Path, ...] = ()  # hidden, even inside a folder that the interpreter needs


class Process(Protocol):
    def poll(self) -> int | None:
        """Return the exit status, negative for a signal, or None while it runs."""

    def kill(self) -> None:
        """End the process and all that it started, and wait for that."""

    def wait(self, timeout_s: float) -> int | None:
        """Return the exit status, or None if it still runs after `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while (status := self.poll()) is None and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return status


class LocalProcess(Process):
    """A local process is a program that runs the worker and relays its exit status."""

    def __init__(
        self, words: Sequence[str], env: Mapping[str, str], command: Command, stdin: int
    ) -> None:
        self.resources = contextlib.ExitStack()  # released when the process is killed
        self._watchdog = Watchdog(command.log)
        try:
            self._process = subprocess.Popen(
                words,
                env=env,
                cwd=command.cwd,
                stdin=stdin,
                stdout=self._watchdog.log,
                stderr=self._watchdog.log,
                start_new_session=True,
            )
        except OSError as error:
            self._watchdog.stop()
            raise BadInput(f"cannot run {error.filename or words[0]}: {error.strerror}") from error
        self.pid = self._process.pid

    def poll(self) -> int | None:
        status = self._process.poll()
        return None if status is None else exit_status(status)

    def kill(self) -> None:
        self._watchdog.stop()
        self._end()
        self.resources.close()

    @abc.abstractmethod
    def _end(self) -> None:
        """End the program and all below it, and wait for that."""


class Supervised(LocalProcess):
    """This runs the worker under the supervisor, which confines it if there is a policy."""

    def __init__(
        self,
        words: Sequence[str],
        env: Mapping[str, str],
        command: Command,
        policy: Policy | None = None,
    ) -> None:
        if not shutil.which(command.cwd / words[0] if "/" in words[0] else words[0]):
            raise BadInput(f"cannot run {words[0]}: there is no such program")
        packages = str(Path(kernelopt.__file__).parents[1])
        supervisor = [sys.executable, "-I", "-S", "-c", _SUPERVISE, packages]
        # An interpreter may need this variable to find its own library.
        own_env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
        super().__init__(supervisor, own_env, command, subprocess.PIPE)
        assert self._process.stdin
        self._lifeline = self._process.stdin
        with ignoring("starting a worker", BrokenPipeError):  # its log says why it ended
            order = {"words": words, "env": env, "policy": policy}
            self._lifeline.write(json.dumps(order).encode() + b"\n")
            self._lifeline.flush()

    def _end(self) -> None:
        with ignoring("closing the supervisor's input", BrokenPipeError):
            self._lifeline.close()
        self._process.terminate()
        self._process.wait()


def memory_limit(host: Host) -> int:
    if host.memory_gb is not None:
        return int(host.memory_gb * 2**30)
    return int(_DEFAULT_MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * PAGE_BYTES)


def exit_status(relayed: int) -> int:
    """Decode a sandbox's status, which is 128 plus the number if a signal ended its child."""
    return 128 - relayed if 128 < relayed < 128 + signal.NSIG else relayed
