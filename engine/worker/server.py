"""Answers the engine's requests, one at a time."""

import gc
import json
import os
import socket
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelopt.engine.core import codec, protocol
from kernelopt.engine.core.measurements import Examination
from kernelopt.engine.core.protocol import Failure, Request
from kernelopt.engine.worker.errors import UserCodeError, describe
from kernelopt.engine.worker.system import device, driver
from kernelopt.engine.worker.system.gpu_lock import GpuLock

Handler = Callable[[Request[Any]], Any]


def serve(channel: socket.socket, folder: Path, role: str) -> None:
    stream: Any = channel.makefile("rwb")
    turns = GpuLock(stream) if "KERNELOPT_SHARES_GPU" in os.environ else None
    handle = _handler(folder, role)
    if turns and role != "compile":
        handle = turns.around(handle)
    gc.freeze()
    gc.enable()
    for line in stream:
        message = json.loads(line)
        if turns:
            turns.is_kept = message["keeps_turn"]
        answer = _refuse(role) or _answer(handle, message)
        answer = _refuse(role) or answer
        if turns and not turns.is_kept:
            turns.give_up()  # only now is what a failed request held free again
        stream.write(json.dumps(answer).encode() + b"\n")
        stream.flush()


def _handler(folder: Path, role: str) -> Handler:
    # Triton reads this when it is imported, so the imports below have to wait.
    interprets = role != "compile" and not device.has_gpu()
    os.environ["TRITON_INTERPRET"] = str(int(interprets))
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

    if "KERNELOPT_TRITONS_PTXAS" not in os.environ:
        _set_triton_ptxas_path()  # workers must agree on the assembler to share Triton's cache
    if role == "compile":
        from kernelopt.engine.worker.compile.compiler import Compiler

        return Compiler(folder).handle
    if interprets:
        from kernelopt.engine.worker.system import interpreter

        interpreter.install()
    from kernelopt.engine.worker.session import Session

    if role == "confirm":
        _warm_up()
    return Session(folder).handle


def _warm_up() -> None:
    """The first compile of a process spends seconds on hashes and imports. Do those early."""
    from torch._inductor.codecache import torch_key
    from triton.runtime.cache import triton_key

    from kernelopt.engine.worker.recording import store

    torch_key()
    triton_key()
    store.import_kinds()


def _refuse(role: str) -> dict[str, Any] | None:
    """Asked before and after each request, which may be the one that initialises CUDA."""
    problem = None if role == "compile" else driver.find_problem()
    return {"refusal": problem} if problem else None


def _answer(handle: Handler, message: dict[str, Any]) -> dict[str, Any]:
    try:
        if message["version"] != protocol.VERSION:
            raise ValueError(f"the worker speaks version {protocol.VERSION} of the protocol")
        request = codec.decode(protocol.REQUESTS[message["request"]], message["body"])
        reply = handle(request)
        device.synchronize()
        if isinstance(reply, Examination):
            device.release_memory()
        return {"reply": codec.encode(reply)}
    except (Exception, SystemExit) as error:  # noqa: BLE001 - the process boundary
        traceback.print_exc()
        return {"failure": codec.encode(_failure(error))}


def _failure(error: BaseException) -> Failure:
    on_cpu = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
    # Torch raises the same for a kernel's shared memory, however free the GPU is.
    on_gpu = isinstance(error, torch.OutOfMemoryError) and "out of resource" not in str(error)
    if on_cpu or on_gpu:
        return Failure("memory", "it ran out of memory", fatal=not device.is_usable())
    kind = "input" if isinstance(error, UserCodeError) else "error"
    message = str(error) if isinstance(error, UserCodeError) else describe(error)
    return Failure(kind, message, fatal=not device.is_usable())  # type: ignore[arg-type]
