"""Watches what hand-written host code does: its torch operations, allocations and launches."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import triton
from torch import Tensor
from triton.runtime import Autotuner
from triton.runtime.jit import mangle_type

from kernelopt.engine.core.plan import Argument, Step
from kernelopt.engine.core.protocol import ExecutionTrace, KernelJob, SubmissionLaunch
from kernelopt.engine.gates import static
from kernelopt.engine.worker.compat import TorchDispatchMode, tree_leaves
from kernelopt.engine.worker.compile import composites
from kernelopt.engine.worker.system import device, launches, memory
from kernelopt.engine.worker.system.tensors import dtype_name

MATMULS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot")
ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
COMPILER_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "enable_fp_fusion")

Allocate = Callable[[int, torch.dtype], Tensor]


class _Watch(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Keep a candidate's own `torch.compile` from falling back to eager for good."""
        return True


class OperationWatch(_Watch):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._float_types: set[str] = set()
        self._library_calls: list[str] = []
        self._tf32_allowed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for value in tree_leaves((args, result)):
            if isinstance(value, Tensor) and value.is_floating_point():
                self._float_types.add(dtype_name(value.dtype))
        name = func.overloadpacket.__name__
        if name in MATMULS or any(word in name for word in ("convolution", "attention", "rnn")):
            self._library_calls.append(f"aten.{name}")
            backends: Any = torch.backends
            flags = backends.cudnn.conv if "conv" in name else backends.cuda.matmul
            self._tf32_allowed |= flags.fp32_precision == "tf32"
        return result

    def to_trace(self) -> ExecutionTrace:
        float_types = tuple(sorted(self._float_types))
        return ExecutionTrace(float_types, tuple(self._library_calls), self._tf32_allowed)


class PoisonAllocations(_Watch):
    """This mode makes `torch.empty` and its kin return poisoned memory with canaries."""

    def __init__(self, allocator: Allocate) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._allocator = allocator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ not in ALLOCATIONS or result.device != device.current():
            return result
        if numel := result.untyped_storage().nbytes() // result.itemsize:
            storage = self._allocator(numel, result.dtype).untyped_storage()
            result.set_(storage, 0, result.shape, result.stride())
        return result


class LaunchWatch:
    """This notes each distinct launch of a jit function, with the config that was picked."""

    def __init__(self, *, cautious: bool) -> None:
        self.launches: dict[str, SubmissionLaunch] = {}
        self.autotuners: list[Any] = []
        self.streams: set[int] = set()
        self._is_cautious = cautious  # skips launches that gate 1 has yet to clear

    def install(self) -> AbstractContextManager[None]:
        return launches.intercept(self._note, (*launches.JIT_TYPES, Autotuner))

    def _note(self, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if isinstance(kernel, Autotuner):
            self.autotuners += [] if kernel in self.autotuners else [kernel]
        elif not kwargs.get("warmup") and "triton_heuristics" not in kernel.fn.__globals__:
            self.streams.add(device.stream())
            launch = describe_launch(kernel.fn, args, kwargs, with_values=False)
            self.launches[repr(launch)] = launch
            return not (self._is_cautious and _may_be_fatal(launch))
        return True


def _may_be_fatal(launch: SubmissionLaunch) -> bool:
    grid = zip(map(int, launch.job.step.grid), static.MAX_GRID, strict=True)
    return launch.largest_numel > static.INT32_LIMIT or any(size > limit for size, limit in grid)


def _spell(value: object) -> str:
    """Spell what Triton may specialize on. Floats are left out, so that they make no new launch."""
    if isinstance(value, Tensor):
        return dtype_name(value.dtype)
    return str(value) if isinstance(value, int) else ""


def describe_launch(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], *, with_values: bool = True
) -> SubmissionLaunch:
    """Describe a launch as a compile job. Without values, launches that compile alike are equal."""
    signature = inspect.signature(function)
    bound = signature.bind(*args, **{k: v for k, v in kwargs.items() if k in signature.parameters})
    bound.apply_defaults()
    grid = kwargs["grid"](bound.arguments) if callable(kwargs["grid"]) else kwargs["grid"]
    x, y, z = (str(int(size)) for size in (*grid, 1, 1)[:3])
    # An enum or a tl.constexpr counts as the value that it holds.
    values = {name: getattr(value, "value", value) for name, value in bound.arguments.items()}
    # Only `kernel[grid](…)` itself knows how to specialize those, and it needs all the values.
    as_launched = any(map(composites.is_composite, values.values()))
    arguments, constants, encoded = [], {}, {}
    for name, value in values.items():
        is_constant = "constexpr" in str(signature.parameters[name].annotation) or value is None
        if composites.is_composite(value):
            encoded[name] = composites.encode(value, is_constant=is_constant)
        elif is_constant:
            is_type = isinstance(value, triton.language.dtype)
            is_plain = isinstance(value, (int, float, str, type(None)))
            constants[name] = f"tl.{value.name}" if is_type else value if is_plain else repr(value)
        else:
            address = value.data_ptr() if isinstance(value, Tensor) else value
            divisible = type(address) is int and address % 16 == 0
            text = _spell(value) if with_values or as_launched else ""
            arguments.append(Argument(name, str(mangle_type(value)), text, divisible))
    options = {name: kwargs[name] for name in COMPILER_OPTIONS if kwargs.get(name) is not None}
    step = Step(function.__qualname__, tuple(arguments), constants, (x, y, z), options)
    tensors = [value for value in tree_leaves([*values.values()]) if isinstance(value, Tensor)]
    path = inspect.getfile(function)
    job = KernelJob(step, path=path, as_launched=as_launched, composites=encoded)
    return SubmissionLaunch(job, max(map(memory.span_of, tensors), default=0))
