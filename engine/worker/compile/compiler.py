"""Compiles kernels in parallel, with no GPU, into the Triton cache that the other workers read."""

import hashlib
import inspect
import json
import multiprocessing
import operator
import os
import re
import signal
import subprocess
import time
from collections import defaultdict
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import triton
from triton.runtime.cache import triton_key

from kernelopt.engine.core import codec
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.measurements import Binary, Resources
from kernelopt.engine.core.plan import Argument, Step
from kernelopt.engine.core.protocol import Compile, KernelJob, Request
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.compile import composites, races
from kernelopt.engine.worker.errors import UserCodeError, blame_user, describe
from kernelopt.engine.worker.system import launches, variants
from kernelopt.engine.worker.system.sources import import_file, write_kernel_file
from kernelopt.runtime.plans import compile_step, import_kernels

# A config that takes many times as long as its kernel's others is spilling, and would lose anyway.
STRAGGLER_FACTOR = 4.0
STRAGGLER_GRACE_S = 3.0

FLOAT = r"(bf16|f16|f32|f64|f8\w+)"
ARITHMETIC = (  # a dot sums in the type of its result
    r"(?:arith\.(?:addf|subf|mulf|divf)|math\.(?!absf)\w+"
    r"|tt\.(?:extern_elementwise|dot|atomic_rmw fadd,))"
)


class Compiler:
    """The compiler forks for each kernel, so that a hang or a crash costs only that kernel."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._slots = len(os.sched_getaffinity(0))
        compat.import_triton_helpers()  # this and hashing Triton are too slow for every fork
        triton_key()

    def handle(self, request: Request[Any]) -> tuple[Binary, ...]:
        assert isinstance(request, Compile)
        jobs = request.jobs
        waiting = list(enumerate(jobs))
        running: dict[Any, tuple[int, Any, float]] = {}
        done: dict[int, Binary] = {}
        durations: dict[str, list[float]] = defaultdict(list)  # by the kernel's name
        while waiting or running:
            while waiting and len(running) < self._slots:
                index, job = waiting.pop(0)
                pipe, child = self._fork(job, request.capability)
                running[pipe] = (index, child, time.monotonic())
            ready = wait(list(running), timeout=0.1)
            for pipe, (index, child, started) in list(running.items()):
                job, elapsed = jobs[index], time.monotonic() - started
                if pipe in ready:
                    done[index] = _receive(pipe, job)
                    durations[job.step.kernel] += [] if job.is_baseline else [elapsed]
                elif elapsed > _time_limit(request, job, durations):
                    error = f"it was still compiling after {elapsed:.0f} s"
                    done[index] = Binary(job.step.kernel, error)
                    _kill_ptxas(child)
                else:
                    continue
                child.kill()
                child.join()
                pipe.close()
                del running[pipe]
        return tuple(done[index] for index in range(len(jobs)))

    def _fork(self, job: KernelJob, capability: int) -> tuple[Any, Any]:
        path = write_kernel_file(self._folder, job.source) if job.source else Path(job.path or "")
        if job.root:  # import it once, before forking; the fork reports an error when it recurs
            with ignoring(f"importing {job.path}", UserCodeError), blame_user(Path(job.root)):
                variants.load(Path(job.root), job.path or "", job.home)
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_compile_in_child, args=(job, path, capability, sender))
        child.start()
        sender.close()
        return receiver, child


def _time_limit(request: Compile, job: KernelJob, durations: dict[str, list[float]]) -> float:
    peers = sum(not it.is_baseline and it.step.kernel == job.step.kernel for it in request.jobs)
    done = sorted(durations.get(job.step.kernel, ()))
    if job.is_baseline or not request.drop_stragglers or 2 * len(done) < max(1, peers):
        return request.timeout_s
    return min(request.timeout_s, STRAGGLER_GRACE_S + STRAGGLER_FACTOR * done[len(done) // 2])


def _kill_ptxas(child: Any) -> None:
    """Kill a fork's ptxas, which would otherwise outlive it and go on taking a core."""
    with ignoring("killing a ptxas that has ended", OSError):
        for pid in Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text().split():
            os.kill(int(pid), signal.SIGKILL)


def _receive(pipe: Any, job: KernelJob) -> Binary:
    try:
        return codec.decode(Binary, json.loads(pipe.recv_bytes()))
    except EOFError:
        return Binary(job.step.kernel, "the compiler crashed")


def _compile_in_child(job: KernelJob, path: Path, capability: int, pipe: Connection) -> None:
    try:
        binary = _inspect(_compile(job, path, capability), job)
    except Exception as error:  # noqa: BLE001 - the process boundary
        binary = Binary(job.step.kernel, describe(error) + _quote_line(error))
    pipe.send_bytes(json.dumps(codec.encode(binary)).encode())


def _compile(job: KernelJob, path: Path, capability: int) -> Any:
    constants = {name: decode_constant(value) for name, value in job.step.constants.items()}
    module: object
    if job.root:
        own = variants.load(Path(job.root), job.path or "", job.home)
        module = SimpleNamespace(**variants.build_namespace(own, path)) if job.source else own
    else:
        module = import_file(path) if job.path and not job.is_stored else import_kernels(path)
    function = _find_jit_function(module, job.step.kernel)
    if job.root or job.as_launched:
        constants |= {name: composites.decode(data) for name, data in job.composites.items()}
        return _compile_as_launched(function, job.step, constants, capability)
    # Triton's cache tells a tuple from a list, so the step is passed as a launch will pass it.
    return compile_step(function, codec.encode(replace(job.step, constants=constants)), capability)


def _compile_as_launched(kernel: Any, step: Step, constants: Any, capability: int) -> Any:
    """Compile as `kernel[grid](…)` would, so that the launch finds its binary in the cache."""
    triton.runtime.driver.set_active(launches.OfflineDriver(capability))
    values = {argument.name: make_example(argument) for argument in step.arguments}
    settings = constants | step.options  # a kernel may have `num_warps` as a parameter
    return kernel.run(grid=None, warmup=True, **values, **settings)


def make_example(argument: Argument) -> object:
    if argument.is_pointer:
        return composites.make_pointer(argument.value, is_aligned=argument.divisible)
    if argument.value in ("True", "False"):
        return argument.value == "True"
    return int(argument.value) if argument.value else 0.5


def _quote_line(error: BaseException) -> str:
    """Quote the line of the kernel at which Triton stopped, if it names one."""
    number = getattr(getattr(error, "node", None), "lineno", 0)
    lines = (getattr(error, "src", None) or "").split("\n")
    return f" (at `{lines[number - 1].strip():.200}`)" if 0 < number <= len(lines) else ""


def decode_constant(value: object) -> Any:
    """Restore a dtype, which travels as text."""
    is_type = isinstance(value, str) and value.startswith("tl.")
    return triton.language.dtype(str(value).removeprefix("tl.")) if is_type else value


def _find_jit_function(module: Any, qualified_name: str) -> Any:
    function = operator.attrgetter(qualified_name)(module)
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
        arithmetic=_find_all(rf"= {ARITHMETIC} .*[ x<]{FLOAT}>? loc", ir),
        narrowings=_find_all(rf"= (?:arith\.truncf|tt\.fp_to_fp) .*[ x<]{FLOAT}>? loc", ir),
        dots=tuple(sorted({_dot_type(line) for line in re.findall(r"= tt\.dot .*", ir)})),
        wide_offsets=bool(
            re.search(r"tt\.addptr .*[ x<]i64>? loc|tt\.(make_tensor|descriptor)_", ir)
        ),
        resources=_read_resources(compiled) if job.wants_resources else None,
        colliding_axes=tuple(a for a in races.colliding_axes(ir) if job.step.grid[a] != "1"),
    )


def _read_resources(compiled: Any) -> Resources | None:
    """Read register and stack use from the binary, with the cuobjdump that comes with Triton."""
    cubin = next(path for path in compiled.metadata_group.values() if path.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
    listing = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    if not (usage := re.search(r"REG:(\d+) STACK:(\d+)", listing)):
        return None
    metadata = compiled.metadata
    return Resources(metadata.num_warps, int(usage[1]), int(usage[2]), metadata.shared)


def _find_all(pattern: str, ir: str) -> tuple[str, ...]:
    return tuple(sorted(set(re.findall(pattern, ir))))


def _dot_type(line: str) -> str:
    operand = re.findall(r": tensor<[\dx]+(\w+)>", line)[0]
    precision = re.findall(r"inputPrecision = (\w+)", line)
    is_reduced = operand == "f32" and precision and precision != ["ieee"]
    return str(precision[0] if is_reduced else operand)
