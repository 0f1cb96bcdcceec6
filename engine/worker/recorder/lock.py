"""Holds a shared GPU's lock in a command's process, from its first model call or kernel launch.

So its imports and the loading of its data hold nothing, and neither do its compiles. It has the GPU
alone only to time something.
"""

import atexit
import functools
import os
import socket
from typing import Any

from kernelopt.engine.worker.recording.lock_relay import SOCKET_VARIABLE
from kernelopt.engine.worker.system import device, frames
from kernelopt.engine.worker.system.gpu_lock import Access, GpuLock


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") in ("0", "-1")


def acquire(access: Access | None = None) -> None:
    if lock := _connect():
        lock.acquire(access)


def close() -> None:
    if lock := _connect():
        lock.close()


@functools.cache
def _connect() -> GpuLock | None:
    # The other ranks have other GPUs, and may wait for the first one without end.
    if SOCKET_VARIABLE not in os.environ or not is_first_rank():
        return None
    with socket.socket(socket.AF_UNIX) as channel:  # its stream keeps it open
        channel.connect(os.environ[SOCKET_VARIABLE])
        stream: Any = channel.makefile("rwb")
    lock = GpuLock(stream, Access.SHARE)
    device.wait_for_quiet = lambda: lock.acquire(Access.ALONE)
    with frames.pause_profiling():
        lock.release_while_compiling()
    atexit.register(close)  # a process takes about a second to end
    return lock
