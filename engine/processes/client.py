"""Starts a worker process, sends it requests, and replaces it when it dies."""

import contextlib
import errno
import json
import logging
import os
import re
import select
import shutil
import signal
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import kernelopt
from kernelopt.engine.core import codec, protocol
from kernelopt.engine.core.errors import CouldNotRun
from kernelopt.engine.core.protocol import Failure, Request
from kernelopt.engine.core.redaction import redact
from kernelopt.engine.processes import compiler_cache, sandbox
from kernelopt.engine.processes.ahead import Ahead
from kernelopt.engine.processes.gpu_lock import GpuLock
from kernelopt.engine.processes.sandbox import data
from kernelopt.engine.processes.workspace import Workspace

log = logging.getLogger(__name__)

Reply = TypeVar("Reply")

PACKAGE = Path(kernelopt.__file__).parent
MAX_REPLY_BYTES = 256 << 20
MAX_DEBUG_BYTES = 4 << 20  # of each process's debug log; the rest is not relayed
MAX_DEBUG_LINE_LENGTH = 4000
POLL_S = 0.1
# The fields of a reply that hold prose. Code and names must reach the next request as they are.
_PROSE = (
    *(
        "arguments",
        "case",
        "detail",
        "error",
        "failure",
        "inputs",
        "misses",
        "obstacle",
        "reason",
        "refusal",
    ),
    *("no_float64", "reply", "too_large", "unjudged"),
)


class WorkerFailed(Exception):
    """A request failed. `kind` says whether by the user's code, memory, a timeout or a crash."""

    def __init__(self, failure: Failure) -> None:
        message = redact(failure.message)
        super().__init__(data.add_advice(message) if failure.kind == "input" else message)
        self.kind = failure.kind


def stop_on_full_disk(message: str) -> None:
    """End the run if `message` reports a full disk, which must not count against a candidate."""
    if os.strerror(errno.ENOSPC) in message:
        raise CouldNotRun("the disk is full: free some space, then go on with --resume")


def _redact_prose(fields: dict[str, Any]) -> dict[str, Any]:
    for name in fields.keys() & _PROSE:
        if isinstance(value := fields[name], str):
            fields[name] = redact(value)
        elif name == "misses" and isinstance(value, list):
            fields[name] = list(map(redact, value))
    return fields


def _relay(file: BinaryIO | None) -> None:
    """Log the whole lines that a worker has added to its debug log. User code can write there."""
    if file is None or file.tell() >= MAX_DEBUG_BYTES:
        return
    *lines, unfinished = file.read(MAX_DEBUG_BYTES - file.tell()).split(b"\n")
    for line in lines:
        text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", redact(line.decode(errors="replace")))
        name, _, message = text[:MAX_DEBUG_LINE_LENGTH].partition(" ")
        if re.fullmatch(r"kernelopt[\w.]*", name):
            log.handle(log.makeRecord(name, logging.DEBUG, "", 0, message, (), None))
    if file.tell() < MAX_DEBUG_BYTES:
        file.seek(-len(unfinished), os.SEEK_CUR)
    else:
        log.debug("a worker has logged %d bytes, and the rest is dropped", MAX_DEBUG_BYTES)


class Worker:
    """A worker starts on its first request, and again after a timeout or a crash.

    `role` is "run", "confirm" (the same, with time to warm up) or "compile" (no GPU needed).
    """

    def __init__(
        self,
        workspace: Workspace,
        role: str = "run",
        env: dict[str, str] | None = None,
        wrapper: tuple[str, ...] = (),
    ) -> None:
        self._workspace, self._role, self._env, self._wrapper = workspace, role, env or {}, wrapper
        self._process: sandbox.Process | None = None
        self._sockets: list[socket.socket] = []  # the listener, the lifeline, the channel
        self._setup: list[Request[Any]] = []
        self._restored = self._keeps_lock = False
        self._log = Path()
        self._ahead: Ahead | None = None
        self._copies: Path | None = None  # holds the scratch copies that its commands run in
        self._debug_log: BinaryIO | None = None
        lock_file = workspace.host.gpu_lock
        self._lock = GpuLock(lock_file, workspace.clock) if lock_file else None

    @property
    def is_started(self) -> bool:
        return self._process is not None

    def start(self) -> None:
        """Begin the slow imports now, without waiting for them."""
        if self._process:
            return
        workspace = self._workspace
        folder = Path(tempfile.mkdtemp(dir=workspace.scratch))
        listener = socket.socket(socket.AF_UNIX)
        self._sockets = [listener]
        listener.bind(str(folder / "socket"))
        listener.listen()
        self._log = workspace.private / f"{folder.name}.log"
        self._copies = Path(tempfile.mkdtemp(prefix="copies-", dir=workspace.scratch))
        env = {**workspace.worker_env, protocol.COPIES_VARIABLE: str(self._copies), **self._env}
        if log.isEnabledFor(logging.DEBUG):
            # It is opened first, so that user code cannot put a link to another file in its place.
            self._debug_log = (folder / "debug").open("xb+")
            env[protocol.DEBUG_LOG_VARIABLE] = self._debug_log.name
        boot = PACKAGE / "engine" / "worker" / "boot.py"
        command = sandbox.Command(
            arguments=(str(boot), str(PACKAGE), str(folder), str(workspace.cache), self._role),
            env=env,
            cwd=workspace.root,
            readable=(*workspace.readable, PACKAGE, (PACKAGE / "engine").resolve()),
            writable=(workspace.scratch, workspace.cache),
            log=self._log,
            wrapper=self._wrapper,
            data=tuple(Path(folder.path) for folder in workspace.host.data),
            withheld=tuple(map(Path, workspace.host.withheld)),
        )
        self._process = sandbox.start(workspace.host, command)

    def set_up(self, request: Request[Reply], timeout_s: float | None = None) -> Reply:
        """Ask as `ask` does, and ask again of every process that replaces this one."""
        reply = self.ask(request, timeout_s)
        self._setup.append(request)
        return reply

    def reset(self) -> None:
        """End the process, and forget what `set_up` asked of it."""
        self.close()
        self._setup.clear()

    def ask(self, request: Request[Reply], timeout_s: float | None = None) -> Reply:
        """Return the reply. `timeout_s` covers this request, and the workspace's clock all."""
        if self._ahead and self._ahead.request == request and self.wait_until_idle():
            reply, self._ahead = self._ahead.reply, None
            return reply  # type: ignore[no-any-return]
        if self._ahead:  # it has done other work than this, or failed
            self.close()
        try:
            return self._ask(request, timeout_s)
        except WorkerFailed as failure:
            log.debug("%s failed (%s): %s", type(request).__name__, failure.kind, failure)
            if not self.repair_cache(str(failure)):
                raise
        return self._ask(request, timeout_s)

    def ask_ahead(self, request: Request[Any], timeout_s: float | None = None) -> None:
        """Set the worker to a request now. If the next `ask` is for it, that takes the reply."""
        if self._ahead:
            self.close()
        self.start()
        self._ahead = Ahead(request, lambda: self._ask(request, timeout_s))
        self._ahead.start()

    def wait_until_idle(self) -> bool:
        """Wait for what was asked ahead, and tell whether its reply is there."""
        if self._ahead:
            self._ahead.wait(self._workspace.clock)
        return bool(self._ahead and self._ahead.is_answered)

    def take_over(self, other: "Worker") -> None:
        """End this worker's process, and go on with that of an idle worker of the same role."""
        self.close()
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__

    def repair_cache(self, error: str) -> bool:
        """Tell whether a damaged compiler cache explains `error`, and asking again may succeed."""
        if not compiler_cache.repair(self._workspace.cache, error):
            return False
        self._workspace.clock.say("removed damaged files from the compiler cache")
        self.close()
        return True

    @contextlib.contextmanager
    def keep_gpu_lock(self, beside: "Worker | None" = None) -> Iterator[None]:
        """Keep a shared GPU's lock between many short requests.

        Ask no other worker meanwhile, except the one `beside` it, which must be keeping it too.
        """
        own, self._keeps_lock = self._lock, True
        try:
            if beside and beside._lock:  # which holds it for both, so this one never waits
                beside._lock.acquire()
                self._lock = GpuLock(str(self._workspace.private / "guest"), self._workspace.clock)
            yield
            self._keeps_lock = False
            if self._lock and self._lock.is_held:
                self.ask(protocol.Describe())
        finally:
            if self._lock and self._lock is not own:
                self._lock.release()
            self._lock, self._keeps_lock = own, False

    def output(self, size: int = 20_000) -> str:
        """Return the end of what the process printed, redacted before it is cut to `size`."""
        with self._log.open("rb") as file:
            file.seek(max(0, self._log.stat().st_size - 2 * size))
            return redact(file.read(2 * size).decode(errors="replace"))[-size:]

    def finish(self, timeout_s: float) -> None:
        """Let the process end by itself, for a wrapper that reports only then."""
        self._sockets[2].close()
        if self._process:
            self._process.wait(min(timeout_s, self._workspace.clock.left_s))
        self.close()

    def close(self) -> None:
        if self._ahead and self._ahead is not threading.current_thread():
            self._ahead.cancel()
            self._ahead = None
        if self._process:
            self._process.kill()
        if self._copies:
            shutil.rmtree(self._copies, ignore_errors=True)
        for connection in self._sockets:
            connection.close()
        if self._lock:
            self._lock.release()
        if self._debug_log:
            with self._debug_log:
                _relay(self._debug_log)
        self._process, self._sockets, self._restored, self._debug_log = None, [], False, None

    def _ask(self, request: Request[Reply], timeout_s: float | None) -> Reply:
        try:
            if not self._restored:
                self.start()
                while len(self._sockets) < 3:
                    self._wait(self._sockets[0], None)
                    self._sockets.append(self._sockets[0].accept()[0])
                for earlier in self._setup:
                    self._exchange(earlier, None)
                self._restored = True
            return self._exchange(request, timeout_s)
        except WorkerFailed as failure:
            stop_on_full_disk(str(failure))
            raise

    def _exchange(self, request: Request[Reply], timeout_s: float | None) -> Reply:
        channel = self._sockets[2]
        deadline = None if timeout_s is None else self._workspace.clock.elapsed_s + timeout_s
        message = {"version": protocol.VERSION, "request": type(request).__name__}
        message["keeps_lock"] = self._keeps_lock
        reply = bytearray()
        try:
            channel.settimeout(max(POLL_S, self._workspace.clock.left_s))
            channel.sendall(json.dumps({**message, "body": codec.encode(request)}).encode() + b"\n")
            while not reply.endswith(b"\n"):
                self._wait(channel, deadline)
                received = channel.recv(1 << 20)
                if not received or len(reply) > MAX_REPLY_BYTES:
                    raise self._explain_crash()
                reply += received
                self._serve_lock(reply)
        except (ConnectionError, TimeoutError):
            raise self._explain_crash() from None
        _relay(self._debug_log)
        return self._decode(request, reply)

    def _serve_lock(self, received: bytearray) -> None:
        """Act on the lines about the GPU lock that come before a reply, and drop them."""
        while self._lock and received.startswith(protocol.GPU_LOCK_LINES):
            line = bytes(received[: received.index(b"\n") + 1])
            del received[: len(line)]
            if self._lock.serve(line):
                self._sockets[2].sendall(b"\n")

    def _decode(self, request: Request[Reply], reply: bytearray) -> Reply:
        try:
            answer = json.loads(reply, object_hook=_redact_prose)
            if "refusal" in answer:
                self.close()
                raise CouldNotRun(answer["refusal"])
            if "failure" not in answer:
                return codec.decode(request.reply_type(), answer["reply"])  # type: ignore[no-any-return]
            failure = codec.decode(Failure, answer["failure"])
        except (ValueError, KeyError, TypeError) as error:
            failure = Failure("crash", f"the worker's reply makes no sense: {error}", fatal=True)
        if failure.fatal:
            self.close()
        raise WorkerFailed(failure)

    def _wait(self, connection: socket.socket, deadline: float | None) -> None:
        clock = self._workspace.clock
        while not select.select([connection], [], [], POLL_S)[0]:
            clock.tick()
            _relay(self._debug_log)
            if self._ahead and self._ahead.is_cancelled:
                raise WorkerFailed(Failure("timeout", "its reply is no longer wanted"))
            if self._process is None or self._process.poll() is not None:
                raise self._explain_crash()
            if clock.left_s <= 0:
                self.close()
                clock.check()
            if deadline is not None and clock.elapsed_s > deadline:
                self.close()
                raise WorkerFailed(Failure("timeout", "it did not finish in time"))

    def _explain_crash(self) -> WorkerFailed:
        time.sleep(POLL_S)  # the socket closes just before the exit status is known
        status = self._process.poll() if self._process else None
        had_connected = len(self._sockets) > 1
        self.close()
        if status is not None and status < 0:
            cause = signal.strsignal(-status) or f"signal {-status}"
        else:
            cause = "".join(self.output().strip().splitlines()[-1:]) or f"exit status {status}"
        if status == 2 and not had_connected:
            return WorkerFailed(Failure("input", cause))
        return WorkerFailed(Failure("crash", f"the worker died: {cause[:500]}"))
