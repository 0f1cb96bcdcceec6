"""Starts a worker, and ends every process below it when it ends or when the engine is gone.

The first line of stdin is a JSON object with the worker's `words`, `env` and `policy`. The end of
stdin, or SIGTERM, ends the worker.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from typing import NoReturn

from kernelopt.engine.processes.supervisor import linux, tree
from kernelopt.engine.processes.supervisor.broker import Broker
from kernelopt.engine.processes.supervisor.ruleset import Policy

_CANNOT_START = 2
_SIGNALS = (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


def main() -> NoReturn:
    order = json.loads(sys.stdin.buffer.readline())
    signals = _watch_signals()
    try:
        linux.adopt_orphans()
        broker = Broker(Policy(*order["policy"])) if order["policy"] else None
        worker = subprocess.Popen(
            order["words"],
            env=order["env"],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=broker.confine if broker else None,
        )
    except OSError as error:
        print(f"cannot run {order['words'][0]}: {error}", flush=True)
        os._exit(_CANNOT_START)
    try:
        if broker:
            broker.start()
        status = _wait(worker.pid, signals, broker)
    finally:
        _end_descendants()
        if broker:
            broker.close()
    os._exit(status if status >= 0 else 128 - status)


def _watch_signals() -> int:
    """Return a descriptor that yields the number of each signal."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)
    return reader


def _wait(worker: int, signals: int, broker: Broker | None) -> int:
    """Return the worker's exit status, or that of a kill if it has to be ended."""
    next_sample = time.monotonic() + tree.SAMPLE_EVERY_S
    while True:
        ready = select.select([sys.stdin, signals], [], [], tree.SAMPLE_EVERY_S)[0]
        if sys.stdin in ready or (ready and set(os.read(signals, 256)) != {signal.SIGCHLD}):
            return -signal.SIGKILL
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                return os.waitstatus_to_exitcode(ended[1])
        if broker and time.monotonic() >= next_sample:
            next_sample = time.monotonic() + tree.SAMPLE_EVERY_S
            if excess := broker.find_excess():
                print(f"\n{excess}", flush=True)
                return -signal.SIGKILL


def _end_descendants() -> None:
    """Kill all descendants, in rounds: a dead child's own children are adopted for the next."""
    while True:
        children = []
        for process in tree.descendants(os.getpid()):
            with contextlib.suppress(ProcessLookupError, PermissionError):  # it ended, or is setuid
                os.kill(process.pid, signal.SIGKILL)
                children += [process.pid] if process.parent == os.getpid() else []
        if not children:
            return
        for child in children:
            os.waitpid(child, 0)
