"""Asks for the lock of a shared GPU on behalf of a command's processes, which only we can reach."""

import contextlib
import os
import select
import socket
import tempfile
import time
from pathlib import Path

from kernelopt.engine.core import protocol
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.worker.system.gpu_lock import LINES, GpuLock

SOCKET_VARIABLE = "KERNELOPT_LOCK_SOCKET"

_ACCESS = {line: access for access, line in LINES.items()}


class LockRelay(contextlib.ExitStack):
    """The worker holds the lock while any process of the command wants it, and no longer."""

    def __init__(self) -> None:
        super().__init__()
        self.environment: dict[str, str] = {}  # for the command
        self.waited_s = 0.0
        self._sockets: list[socket.socket] = []  # the listener, and then one for each process
        self._holders: set[socket.socket] = set()
        if lock := GpuLock.installed:
            lock.release()
            self.callback(lock.release)
            folder = tempfile.mkdtemp(prefix="", dir=os.environ[protocol.COPIES_VARIABLE])
            self.environment[SOCKET_VARIABLE] = path = str(Path(folder, "s"))
            self._sockets.append(listener := self.enter_context(socket.socket(socket.AF_UNIX)))
            listener.bind(path)
            listener.listen()

    def serve(self, seconds: float) -> None:
        """Wait up to `seconds` for the command's processes to ask, and answer them."""
        for ready in select.select(self._sockets, [], [], seconds)[0]:
            if ready is self._sockets[0]:
                self._sockets.append(self.enter_context(ready.accept()[0]))
            else:
                self._answer(ready)

    def _answer(self, process: socket.socket) -> None:
        lock, received = GpuLock.installed, b""
        assert lock
        with ignoring("hearing a process that has ended", ConnectionError):
            received = process.recv(1 << 16)
        if not received:
            self._sockets.remove(process)
        for line in received.splitlines(keepends=True) or [protocol.RELEASE_GPU_LOCK]:
            if line == protocol.RELEASE_GPU_LOCK:
                self._holders.discard(process)
                if not self._holders:
                    lock.release()
                continue
            started = time.monotonic()
            lock.acquire(_ACCESS[line])
            self.waited_s += time.monotonic() - started
            self._holders.add(process)
            with ignoring("answering a process that has ended", ConnectionError):
                process.sendall(b"\n")
