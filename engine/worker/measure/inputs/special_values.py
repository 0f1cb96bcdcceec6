"""Finds the integers that a baseline treats specially, such as an ignored label or a padding id.

Example inputs seldom hold them. They are the constants that the baseline compares an integer
input with, in torch operations or in Triton kernels.
"""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from triton.errors import TritonError
from triton.language import constexpr

from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.plan import Region
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.compat import TorchDispatchMode, tree_leaves, tree_map_only
from kernelopt.engine.worker.measure.inputs import draw, integers, kernel_comparisons
from kernelopt.engine.worker.measure.inputs.kernel_comparisons import Comparison
from kernelopt.engine.worker.measure.inputs.storage import INTEGER_TYPES, Input
from kernelopt.engine.worker.system import device, launches

MAX_VALUES = 16  # for each input
FAR = 99  # from a boundary at 0, this reaches the usual ignored label
MAX_CONSTANT_ELEMENTS = 16  # a larger tensor is data, and no list of special ids

SPECIAL_ARGUMENTS = ("ignore_index", "padding_idx")
NAMED = "named"  # the operator of a value that one of those gives
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "isin")
CLAMPS = {"clamp": ("lt", "gt"), "clamp_min": ("lt",), "clamp_max": ("gt",)}
# Besides views, these hand an input's values on unchanged.
COPIES = (
    *("_to_copy", "_unsafe_view", "cat", "clone", "constant_pad_nd", "copy", "flip", "gather"),
    *("index", "index_put", "index_select", "masked_fill", "masked_select", "repeat", "roll"),
    *("stack", "where"),
)
REFUSALS = (
    *(RuntimeError, ValueError, LookupError, ArithmeticError, AssertionError, TypeError),
    TritonError,
)


def learn_from_call(drawn: Sequence[Input], call: Callable[[], object]) -> bool:
    """Give each argument the special values that `call` shows and accepts. Say if it ran."""
    watched = [it for it in drawn if it.is_argument and (it.is_integer or it.is_drawn)]
    watch = _ComparisonWatch(watched)
    draw.draw(drawn, draw.RECORDED, 0)
    with launches.intercept(watch.read_launch):
        has_run = _succeeds(call, watch)
    generator = torch.Generator(device.current()).manual_seed(0)
    for it, comparisons in watch.found.items():
        for value in _choose_values(it, comparisons, far=not watch.saw_a_kernel):
            draw.draw(drawn, draw.RECORDED, 0)
            integers.plant(it, [value], generator)
            if is_accepted(call):
                it.special_values.add(value)
    draw.draw(drawn, draw.RECORDED, 0)
    return has_run


def is_accepted(call: Callable[[], object]) -> bool:
    """Return whether an eager call runs on the inputs as they are, with every index in range."""
    return _succeeds(call, _BoundsCheck())  # type: ignore[no-untyped-call]


def learn_from_region(region: Region, drawn: Mapping[int, Input]) -> None:
    """Find special values in a region's kernels. `drawn` has the region's inputs, by buffer."""
    functions = ast.parse(region.baseline.source).body
    kernels = {each.name: each for each in functions if isinstance(each, ast.FunctionDef)}
    if "device_assert" in region.baseline.source:  # an index may come from a length or a mask
        for each in drawn.values():
            each.may_be_degenerate = each.is_drawn and not each.mask_values
    for step in region.baseline.steps:
        for argument in (each for each in step.arguments if each.is_pointer):
            it = drawn.get(region.pointers[int(argument.value[1:])].buffer)
            if it and it.is_integer:
                found = _find_in_kernel(kernels[step.kernel], argument.name, it, {})
                it.special_values.update(_choose_values(it, found, far=False))


def _find_in_kernel(
    kernel: ast.FunctionDef, pointer: str, it: Input, scalars: Mapping[str, int]
) -> list[Comparison]:
    """Leave out what may be out of range, since a kernel's addresses cannot be checked first."""
    found = kernel_comparisons.find(kernel, pointer, scalars)
    highest = int(it.recorded.max())
    if "device_assert" in ast.unparse(kernel):
        return [each for each in found if each.is_equality and each.constant <= highest]
    return [c for c in found if c.is_equality or all(-1 <= v <= highest for v in c.values)]


def _choose_values(it: Input, comparisons: Sequence[Comparison], *, far: bool) -> list[float]:
    if not comparisons:
        return []
    low, high = (bound.item() for bound in it.recorded.aminmax())
    if it.is_sorted:  # labels may be sorted by chance, but offsets must stay in order
        comparisons = [
            c
            for c in comparisons
            if c.operator == NAMED or (c.is_equality and not low <= c.constant <= high)
        ]
    elif not it.is_integer:  # the drawn floats lie on both sides of a boundary, and hold zeros
        comparisons = [c for c in comparisons if c.is_equality and c.constant]
    values: list[float] = [value for comparison in comparisons for value in comparison.values]
    for below, above in (sorted(c.values) for c in comparisons if not c.is_equality and far):
        # All values on the side that no example reaches are special, not only the nearest.
        values += [below - FAR] if above <= low else [above + FAR] if below >= high else []
    limits = (torch.iinfo if it.is_integer else torch.finfo)(it.values.dtype)
    return [v for v in dict.fromkeys(values) if limits.min <= v <= limits.max][:MAX_VALUES]


def _succeeds(call: Callable[[], object], mode: TorchDispatchMode) -> bool:
    with device.tolerate("a trial call of the baseline", *REFUSALS):
        with mode:
            call()
        return True
    return False


def _is_integer(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in INTEGER_TYPES


class _ComparisonWatch(TorchDispatchMode):
    """This mode follows inputs' values through copies, and notes what they are compared with."""

    def __init__(self, watched: Sequence[Input]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: dict[Input, list[Comparison]] = defaultdict(list)
        self.saw_a_kernel = False  # that reads an integer input, at addresses that nothing checks
        self._sources = WeakIdKeyDictionary({it.values.untyped_storage(): {it} for it in watched})

    def _sources_of(self, *values: object) -> set[Input]:
        tensors = (t for t in tree_leaves(values) if isinstance(t, Tensor))
        storages = (t.untyped_storage() for t in tensors if t.layout == torch.strided)
        return {it for storage in storages for it in self._sources.get(storage, ())}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not (sources := self._sources_of(args)):
            return result
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in COMPARISONS:
            self._note(args[0], name, args[1])
            self._note(args[1], kernel_comparisons.MIRRORED.get(name, name), args[0])
        elif name in CLAMPS:
            for operator, bound in zip(CLAMPS[name], args[1:], strict=False):
                self._note(args[0], operator, bound)
        elif name in COPIES and isinstance(result, Tensor) and result.dtype != torch.bool:
            copied = args[:1] if name.startswith(("gather", "index")) else args
            self._sources[result.untyped_storage()] = self._sources_of(result, copied)
        for at, parameter in enumerate(compat.get_operator_parameters(func)):
            if parameter.name in SPECIAL_ARGUMENTS:
                default = (kwargs or {}).get(parameter.name, parameter.default_value)
                value = args[at] if at < len(args) else default
                for it in (it for it in sources if it.is_integer and isinstance(value, int)):
                    self.found[it].append(Comparison(NAMED, value))
        return result

    def _note(self, compared: object, operator: str, other: Any) -> None:
        is_small = _is_integer(other) and other.numel() <= MAX_CONSTANT_ELEMENTS
        constants = other.reshape(-1).tolist() if is_small else [other]
        whole = [int(c) for c in constants if isinstance(c, (int, float)) and float(c).is_integer()]
        for it in self._sources_of(compared) - self._sources_of(other):
            self.found[it] += [Comparison(operator, constant) for constant in whole]

    def read_launch(self, jit: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Note the comparisons in a Triton kernel's source, and let the launch go ahead."""
        function, arguments = jit.fn, dict(zip(jit.arg_names, args, strict=False)) | kwargs
        sources = ((name, it) for name, each in arguments.items() for it in self._sources_of(each))
        if not (pointers := [(name, it) for name, it in sources if it.is_integer]):
            return True
        self.saw_a_kernel = True
        defaults = {n: p.default for n, p in inspect.signature(function).parameters.items()}
        named = {**function.__globals__, **defaults, **arguments}
        unwrapped = {n: v.value if isinstance(v, constexpr) else v for n, v in named.items()}
        scalars = {name: value for name, value in unwrapped.items() if type(value) is int}
        kernel: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        for name, it in pointers:
            self.found[it] += _find_in_kernel(kernel, name, it, scalars)
        return True


class _BoundsCheck(TorchDispatchMode):
    """This mode tries each operation on indices on the CPU first, where a bad index raises.

    On a GPU it would trip a device-side assertion, which ends the process's use of CUDA.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_plain = func.is_view or torch.Tag.pointwise in func.tags
        may_assert = any(map(_is_integer, tensors)) or "assert" in func.__name__
        is_torchs = func.namespace == "aten"  # another library's operation may be for CUDA alone
        if is_torchs and may_assert and not is_plain and any(t.is_cuda for t in tensors):
            on_cpu, keywords = tree_map_only(Tensor, _copy_to_cpu, (args, kwargs or {}))
            with ignoring(f"checking {func} on the CPU", NotImplementedError):
                func(*on_cpu, **keywords)
        return func(*args, **(kwargs or {}))


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    """Copy only the shape of a float tensor, whose values do not matter and may be many."""
    return torch.empty_like(tensor, device="cpu") if tensor.is_floating_point() else tensor.cpu()
