"""Answers the engine's requests, one at a time."""

import gc
import json
import logging
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kernelopt.engine.core import codec, protocol
from kernelopt.engine.core.measurements import Examination
from kernelopt.engine.core.protocol import Failure, Request
from kernelopt.engine.worker import compat, errors
from kernelopt.engine.worker.recording.relay import Relay
from kernelopt.engine.worker.system import device, driver, gpu_lock

log = logging.getLogger(__name__)

Handler = Callable[[Request[Any]], Any]


def serve(channel: socket.socket, folder: Path, role: str) -> None:
    """Serve until the engine is gone. In a user's command that was stopped, `role` is "command"."""
    stream: Any = channel.makefile("rwb")
    lock = gpu_lock.GpuLock(stream) if "KERNELOPT_SHARES_GPU" in os.environ else None
    handle = _make_handler(folder, role)
    if lock and role != "compile":
        handle = lock.install(handle)

    def handle_or_relay(request: Request[Any]) -> Any:
        try:
            return handle(request)
        except errors.NeedsCommand as needed:
            relay = Relay(needed.root, needed.target, folder)
        return relay.serve(channel, line)

    gc.freeze()
    gc.enable()
    for line in stream:
        message = json.loads(line)
        if lock:
            lock.is_kept = message["keeps_lock"]
        answer = _find_refusal(role) or _answer(handle_or_relay, message)
        answer = _find_refusal(role) or answer
        if lock and not lock.is_kept:
            lock.release()  # only now is what a failed request held free again
        stream.write(json.dumps(answer).encode() + b"\n")
        stream.flush()


def _make_handler(folder: Path, role: str) -> Handler:
    if role != "command":  # which has inherited all this
        _set_up_triton(interprets=role != "compile" and not device.has_gpu())
    if role == "compile":
        from kernelopt.engine.worker.compile.compiler import Compiler

        return Compiler(folder).handle
    from kernelopt.engine.worker.session import Session

    return Session(folder, warms_up=role == "confirm").handle


def _set_up_triton(*, interprets: bool) -> None:
    # Triton reads this when it is imported, so whatever imports it has to wait.
    os.environ["TRITON_INTERPRET"] = str(int(interprets))
    if "KERNELOPT_TRITONS_PTXAS" not in os.environ:
        compat.use_torchs_ptxas()  # workers must agree on the assembler to share Triton's cache
    if interprets:
        from kernelopt.engine.worker.system import interpreter

        interpreter.install()


def _find_refusal(role: str) -> dict[str, Any] | None:
    """Return a refusal if the GPU is unusable, which may show only once CUDA is initialized."""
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
    except (Exception, SystemExit) as error:
        log.debug("%s failed", message.get("request"), exc_info=True)
        return {"failure": codec.encode(_classify(error))}


def _classify(error: BaseException) -> Failure:
    on_cpu = isinstance(error, MemoryError) or "DefaultCPUAllocator" in str(error)
    # Torch raises the same for a kernel's shared memory, however free the GPU is.
    on_gpu = isinstance(error, torch.OutOfMemoryError) and "out of resource" not in str(error)
    if on_cpu or on_gpu:
        return Failure("memory", "it ran out of memory", fatal=not device.is_usable())
    if isinstance(error, errors.UserCodeError):
        return Failure("input", str(error), fatal=not device.is_usable())
    return Failure("error", errors.describe(error), fatal=not device.is_usable())
