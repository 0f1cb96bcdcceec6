"""Runs a user's command once, with a recorder in each of its Python processes."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

import kernelopt
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.recording import INSTALL_HELION
from kernelopt.engine.core.redaction import redact
from kernelopt.engine.processes.supervisor import tree
from kernelopt.engine.worker.recording import store
from kernelopt.engine.worker.recording.lock_relay import LockRelay
from kernelopt.engine.worker.recording.models import Order
from kernelopt.engine.worker.system import scratch_copy

STARTUP = Path(kernelopt.__file__).parent / "engine" / "worker" / "recorder" / "startup"
ORDER, ENOUGH = "order.json", "enough"  # files in the run's folder
SHOWN_CHARACTERS = 1500
KEPT_BYTES = 64 << 10  # more than is shown, since a secret that is cut in two would not be redacted
POLL_S = 0.05
DYING_S = 1.0


class CommandProcess:
    """This is a command that runs in a scratch copy of `root`, and reports into `folder`."""

    def __init__(self, root: Path, order: Order, folder: Path) -> None:
        self._command, self._folder, self._root = order.command, folder, scratch_copy.make(root)
        store.write_json(folder / ORDER, order)
        self._lock = LockRelay()
        self._shell = subprocess.Popen(
            order.command,
            shell=True,
            cwd=self._root,
            env=_build_environment(self._root, order, folder) | self._lock.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
        )
        self._output = bytearray()
        arguments = (self._shell.stdout, self._output)
        self._reader = threading.Thread(target=_keep_tail, args=arguments, daemon=True)
        self._reader.start()
        self.was_stopped = False

    @property
    def has_ended(self) -> bool:
        return self._shell.poll() is not None

    @property
    def has_shown_enough(self) -> bool:
        return (self._folder / ENOUGH).exists()

    def wait_until(self, is_done: Callable[[], object]) -> None:
        """Wait until then, or for its end. It can have a shared GPU's lock only meanwhile."""
        with self._lock:
            while not (self.has_ended or is_done()):
                self._lock.serve(POLL_S)

    def finish(self, seconds: float, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Wait for its end. Stop it when a recorder has seen enough, or after `seconds`."""
        deadline = time.monotonic() + seconds

        def stop_if_due() -> None:
            if self.has_shown_enough or time.monotonic() > deadline + self._lock.waited_s:
                self._stop()
            else:
                meanwhile()

        self.wait_until(stop_if_due)

    def _stop(self) -> None:
        self.was_stopped = True
        # By parentage, since torchrun gives each rank a process group of its own.
        for pid in (self._shell.pid, *(it.pid for it in tree.descendants(self._shell.pid))):
            with ignoring("stopping a command", ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        self._shell.wait()

    def describe_failure(self) -> str | None:
        """Say how it failed, if it has ended by itself with an error."""
        if self.was_stopped or not (status := self._shell.poll()):
            return None
        tail = self.read_tail()
        tail += f"\n{INSTALL_HELION}" if "No module named 'helion'" in tail else ""
        if "ModuleNotFoundError" in tail:
            tail += f"\nIt ran under {sys.executable}; --python names another interpreter."
        return f"`{self._command}` ended with exit status {status}\n{tail}".strip()

    def read_tail(self) -> str:
        self._reader.join(DYING_S)  # a child that it left running keeps the pipe open
        text = self._output.decode(errors="replace").replace(f"{self._root}/", "")
        text = redact(text).strip()
        if len(text) <= SHOWN_CHARACTERS:
            return text
        tail = text[-SHOWN_CHARACTERS:]
        return tail.partition("\n")[2] or tail  # its first line is cut, so others stand alone

    def read_last_words(self) -> str:
        """Return one line on why it died, as it has or is about to."""
        last = self.read_tail().rpartition("\n")[2]
        return f"`{self._command}` ended with exit status {self._shell.poll()}: {last}"


def _keep_tail(pipe: IO[bytes], kept: bytearray) -> None:
    """Keep only the end of the output, since a command may print without end."""
    with pipe:
        while piece := pipe.read(1 << 16):
            kept[:] = (kept + piece)[-KEPT_BYTES:]


def _build_environment(root: Path, order: Order, folder: Path) -> dict[str, str]:
    env = {"PYTHONHASHSEED": "0", **os.environ}  # each run has to make the same calls
    paths = map(str, (STARTUP, *scratch_copy.list_import_folders(root)))
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, env.get("PYTHONPATH")]))
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    env["PYTEST_ADDOPTS"] = f"{env.get('PYTEST_ADDOPTS', '')} -o cache_dir={folder / 'pytest'}"
    if "PYTHONPYCACHEPREFIX" not in env:
        env["PYTHONDONTWRITEBYTECODE"] = "1"
    if order.purpose == "record":
        env["KERNELOPT_DISABLE"] = "1"
    return env | {"KERNELOPT_RECORD_ROOT": str(root), "KERNELOPT_RECORD_INTO": str(folder)}
