"""Watches the Triton kernels that a form launches, for gates 1 and 2."""

import contextlib
import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx

from kernelopt.engine.core.matches import Launch, LaunchedTensor
from kernelopt.engine.worker.compile import compiler
from kernelopt.engine.worker.errors import ViolationError
from kernelopt.engine.worker.measure import watch
from kernelopt.engine.worker.system import device, launches, memory
from kernelopt.engine.worker.system.sources import write_kernel_file
from kernelopt.engine.worker.system.tensors import dtype_name
from kernelopt.runtime.graph import operators, stand_ins
from kernelopt.runtime.plans import import_kernels


def has_operators(graph: fx.Graph) -> bool:
    return any(str(node.target).startswith(operators.NAMESPACE) for node in graph.nodes)


def list_launches(call: Callable[[], object]) -> tuple[Launch, ...]:
    """Return the distinct launches of a call, none of which may run before gate 1."""
    found: dict[str, Launch] = {}
    buffers: dict[object, tuple[int, Tensor]] = {}  # kept, so that no address recurs
    modules: list[str] = []

    def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        modules.append(function.__module__)
        return function(*args, **kwargs)

    def describe(tensor: Tensor) -> LaunchedTensor:
        key = tensor.data_ptr(), tensor.dtype, memory.span_of(tensor)
        buffer, _ = buffers.setdefault(key, (len(buffers), tensor))
        shape, strides = tuple(tensor.shape), tensor.stride()
        count = math.prod(size for size, step in zip(shape, strides, strict=True) if step)
        nbytes = count * tensor.itemsize
        return LaunchedTensor(dtype_name(tensor.dtype), shape, strides, nbytes, buffer)

    def note(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        step = watch.describe_launch(kernel.fn, args, kwargs).job.step
        given = dict(zip(inspect.signature(kernel.fn).parameters, args, strict=False)) | kwargs
        grid, _ = given.pop("grid"), given.pop("warmup")
        tensors = {name: it for name, it in given.items() if isinstance(it, Tensor)}
        code = stand_ins.hash_code(sys.modules[modules[-1]], kernel)
        found[repr(step)] = Launch(
            source=Path(inspect.getfile(kernel.fn)).read_text(encoding="utf-8"),
            step=step,
            spans={name: memory.span_of(it) for name, it in tensors.items()},
            tensors={name: describe(it) for name, it in tensors.items()},
            module=modules[-1].removeprefix(f"{operators.__package__}."),
            guard=stand_ins.compute_guard(code, stand_ins.describe_launch(grid, given)),
        )
        return False

    # What the kernels would have written may be indices, so it must be in range.
    with (
        launches.intercept(note),
        mock.patch.object(operators, "run", run),
        _allocating(_make_zeros),
    ):
        call()
    return tuple(found.values())


@contextlib.contextmanager
def fence_allocations() -> Iterator[None]:
    """Poison what the operators allocate, and raise `ViolationError` if a kernel writes past it."""
    allocator = memory.Allocator()
    with _allocating(allocator):
        yield
    if not allocator.release():
        raise ViolationError("bounds", "it writes outside an output or a scratch buffer")


def launch_bare(recorded: Sequence[Launch], folder: Path, *, shares_buffers: bool) -> None:
    """Repeat the launches on buffers of exact size, of zeros, or of True for a mask."""
    buffers: dict[int, Tensor] = {}
    for launch in recorded:
        step = launch.step
        values = {it.name: compiler.make_example(it) for it in step.arguments}
        for it in (it for it in step.arguments if it.is_pointer):
            start, dtype = int(not it.divisible), getattr(torch, it.value)
            buffer = _make_zeros(start + launch.spans[it.name], dtype)
            values[it.name] = buffer.fill_(dtype == torch.bool)[start:]
            if shares_buffers:
                number = launch.tensors[it.name].buffer
                values[it.name] = buffers.setdefault(number, buffer[start:])
        constants = {name: compiler.decode_constant(it) for name, it in step.constants.items()}
        kernel = getattr(import_kernels(write_kernel_file(folder, launch.source)), step.kernel)
        kernel[tuple(map(int, step.grid))](**values, **constants | step.options)


def _make_zeros(numel: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros(numel, dtype=dtype, device=device.current())


def _allocating(allocator: watch.Allocate) -> contextlib.AbstractContextManager[object]:
    stock = operators.run

    def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with watch.PoisonAllocations(allocator):
            return stock(function, *args, **kwargs)

    return mock.patch.object(operators, "run", run)
