"""Compiles kernels in parallel, with no GPU, into the Triton cache that the other workers read."""

import hashlib
import inspect
import json
import multiprocessing
import os
import re
import subprocess
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import triton
from torch._inductor.runtime import triton_helpers  # noqa: F401 - imported once, before forking
from triton.runtime.cache import triton_key

from kernelopt import runtime
from kernelopt.engine.core import codec
from kernelopt.engine.core.measurements import Binary, Resources
from kernelopt.engine.core.protocol import Compile, KernelJob, Request
from kernelopt.engine.worker.compile import composites, races, warmup
from kernelopt.engine.worker.errors import describe
from kernelopt.engine.worker.system.sources import import_file, write_kernel_file

# A compile that takes many times as long as its peers is spilling, and would lose anyway.
STRAGGLER_FACTOR = 4.0
STRAGGLER_GRACE_S = 3.0

FLOAT = r"(bf16|f16|f32|f64|f8\w+)"
ARITHMETIC = r"(?:arith\.(?:addf|subf|mulf|divf)|math\.(?!absf)\w+|tt\.extern_elementwise)"


class Compiler:
    """Each kernel compiles in a fork of its own, so a hang or a crash costs only that kernel."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._slots = len(os.sched_getaffinity(0))
        triton_key()  # hashes all of Triton: too slow to repeat in every fork

    def handle(self, request: Request[Any]) -> tuple[Binary, ...]:
        assert isinstance(request, Compile)
        jobs = request.jobs
        waiting = list(enumerate(jobs))
        running: dict[Any, tuple[int, Any, float]] = {}
        done: dict[int, Binary] = {}
        durations: list[float] = []
        while waiting or running:
            while waiting and len(running) < self._slots:
                index, job = waiting.pop(0)
                pipe, child = self._fork(job, request.capability)
                running[pipe] = (index, child, time.monotonic())
            ready = wait(list(running), timeout=0.1)
            limit_s = _time_limit(request, durations)
            for pipe, (index, child, started) in list(running.items()):
                elapsed = time.monotonic() - started
                if pipe in ready:
                    done[index] = _receive(pipe, jobs[index])
                    durations.append(elapsed)
                elif elapsed > limit_s:
                    error = f"it was still compiling after {elapsed:.0f} s"
                    done[index] = Binary(jobs[index].step.kernel, error)
                else:
                    continue
                _end(child)
                pipe.close()
                del running[pipe]
        return tuple(done[index] for index in range(len(jobs)))

    def _fork(self, job: KernelJob, capability: int) -> tuple[Any, Any]:
        path = write_kernel_file(self._folder, job.source) if job.source else Path(job.path or "")
        if job.root:
            warmup.prepare(job)
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_compile_in_child, args=(job, path, capability, sender))
        child.start()
        sender.close()
        return receiver, child


def _time_limit(request: Compile, durations: list[float]) -> float:
    if not request.drop_stragglers or 2 * len(durations) < len(request.jobs):
        return request.timeout_s
    typical = sorted(durations)[len(durations) // 2]
    return min(request.timeout_s, STRAGGLER_GRACE_S + STRAGGLER_FACTOR * typical)


def _end(child: Any) -> None:
    """Its ptxas too, which would otherwise go on taking a core."""
    try:
        assemblers = Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text().split()
        for pid in assemblers:
            os.kill(int(pid), 9)
    except OSError:
        pass
    child.kill()
    child.join()


def _receive(pipe: Any, job: KernelJob) -> Binary:
    try:
        return codec.decode(Binary, json.loads(pipe.recv_bytes()))
    except EOFError:
        return Binary(job.step.kernel, "the compiler crashed")


def _compile_in_child(job: KernelJob, path: Path, capability: int, pipe: Connection) -> None:
    try:
        binary = _inspect(_compile(job, path, capability), job)
    except Exception as error:  # noqa: BLE001 - the process boundary
        binary = Binary(job.step.kernel, describe(error) + _place(error))
    pipe.send_bytes(json.dumps(codec.encode(binary)).encode())


def _compile(job: KernelJob, path: Path, capability: int) -> Any:
    constants = {name: _constant(value) for name, value in job.step.constants.items()}
    if job.root:
        module = warmup.definitions(job, path)
    else:
        module = import_file(path) if job.path else runtime.import_kernels(path)
    function = _jit_function(module, job.step.kernel)
    if job.root or job.as_launched:
        constants |= {name: composites.decode(data) for name, data in job.composites.items()}
        return warmup.compile_as_launched(function, job.step, constants, capability)
    step = {**codec.encode(job.step), "constants": constants}
    return runtime.compile_step(function, step, capability)


def _place(error: BaseException) -> str:
    """The line of the kernel that Triton stopped at."""
    number = getattr(getattr(error, "node", None), "lineno", 0)
    lines = (getattr(error, "src", None) or "").split("\n")
    return f" (at `{lines[number - 1].strip():.200}`)" if 0 < number <= len(lines) else ""


def _constant(value: object) -> object:
    """A dtype travels as text."""
    is_type = isinstance(value, str) and value.startswith("tl.")
    return triton.language.dtype(str(value).removeprefix("tl.")) if is_type else value


def _jit_function(module: Any, qualified_name: str) -> Any:
    function = module
    for name in qualified_name.split("."):
        function = getattr(function, name)
    while not isinstance(function, triton.JITFunction):
        if inspect.isfunction(function):  # `jit` was applied by assignment, under another name
            return triton.jit(function)
        function = function.fn  # under autotune or heuristics
    return function


def _inspect(compiled: Any, job: KernelJob) -> Binary:
    ir = compiled.asm["ttir"]
    # Line tables differ between sources that compile to the same instructions.
    ptx = compiled.asm["ptx"].split(".section\t.debug")[0]
    instructions = re.sub(r"//.*|\.(loc|file)\s.*|\$L__tmp\d+:|\s", "", ptx)
    return Binary(
        kernel=job.step.kernel,
        digest=hashlib.sha256(instructions.encode()).hexdigest()[:16],
        arithmetic=_found(rf"= {ARITHMETIC} .*[ x<]{FLOAT}>? loc", ir),
        narrowings=_found(rf"= (?:arith\.truncf|tt\.fp_to_fp) .*[ x<]{FLOAT}>? loc", ir),
        dots=tuple(sorted({_dot_type(line) for line in re.findall(r"= tt\.dot .*", ir)})),
        wide_offsets=bool(re.search(r"tt\.addptr .*[ x<]i64>? loc|tt\.make_tensor_", ir)),
        resources=_resources(compiled) if job.wants_resources else None,
        colliding_axes=tuple(a for a in races.colliding_axes(ir) if job.step.grid[a] != "1"),
    )


def _resources(compiled: Any) -> Resources | None:
    """From the binary itself, with the cuobjdump that comes with Triton."""
    cubin = next(path for path in compiled.metadata_group.values() if path.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    if not (usage := re.search(r"REG:(\d+) STACK:(\d+)", listing)):
        return None
    metadata = compiled.metadata
    return Resources(metadata.num_warps, int(usage[1]), int(usage[2]), metadata.shared)


def _found(pattern: str, ir: str) -> tuple[str, ...]:
    return tuple(sorted(set(re.findall(pattern, ir))))


def _dot_type(line: str) -> str:
    operand = re.findall(r": tensor<[\dx]+(\w+)>", line)[0]
    precision = re.findall(r"inputPrecision = (\w+)", line)
    return str(
        precision[0] if operand == "f32" and precision and precision != ["ieee"] else operand
    )
