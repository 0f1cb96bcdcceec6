"""Regions of a compiled model, and the launch plans that could replace them.

Sizes, grids and scratch shapes are restricted expressions: integers, the region's dynamic sizes
`n0, n1, …`, a step's constants, `+ - * // %` and `cdiv`. Pointers are `p0, p1, …`. A persistent
kernel's grid may also name `multiprocessors`.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from kernelopt.engine.core import codec
from kernelopt.engine.core.types import Recipe

# The compiler options that a proposer or an agent may choose for a launch.
FREE_OPTIONS = ("num_warps", "num_stages", "maxnreg")

# This starts the name of each kernel that was written for one plan, as no template's does.
KERNEL_PREFIX = "kernelopt_"

# In a grid, this is the number of SMs of the GPU that launches it.
MULTIPROCESSORS = "multiprocessors"

Numbers = tuple[int | bool, ...]
Constant = int | float | bool | str | tuple[int | bool | Numbers, ...] | None


@dataclass(frozen=True)
class Argument:
    """An argument is a kernel parameter, with the value that a launch passes for it."""

    name: str
    type: str  # as in a Triton signature: *fp32, i32
    value: str  # a pointer, a scratch buffer or an expression
    divisible: bool = False  # the compiler may assume a multiple of 16
    # For a `tensordesc<…>`: how many rows, which may be an expression, and their length.
    rows: tuple[int | str, int] | None = None

    KEY_FIELDS = "name type value divisible rows"

    @property
    def is_pointer(self) -> bool:
        return self.type.startswith(("*", "tensordesc<"))


@dataclass(frozen=True)
class Step:
    """A step is one kernel launch."""

    kernel: str
    arguments: tuple[Argument, ...]
    constants: dict[str, Constant]
    grid: tuple[str, str, str]
    options: dict[str, int | bool]  # for the compiler: num_warps, num_stages, …
    tunable: dict[str, int] = field(default_factory=dict)  # free block sizes, and their limits

    KEY_FIELDS = "kernel arguments constants grid options tunable"

    @property
    def config(self) -> dict[str, Any]:
        blocks = {block: self.constants[block] for block in self.tunable}
        return {**blocks, "num_warps": self.options["num_warps"]}

    def configure(self, blocks: Mapping[str, int], num_warps: int) -> "Step":
        options = {**self.options, "num_warps": num_warps}
        return replace(self, constants={**self.constants, **blocks}, options=options)

    def rename(self, values: Mapping[str, str]) -> "Step":
        """Return the step with the given pointers and sizes replaced by other text."""

        def substitute(expression: str) -> str:
            return re.sub(r"\w+", lambda name: values.get(name[0], name[0]), expression)

        x, y, z = map(substitute, self.grid)
        arguments = tuple(replace(a, value=substitute(a.value)) for a in self.arguments)
        return replace(self, arguments=arguments, grid=(x, y, z))


@dataclass(frozen=True)
class Scratch:
    name: str
    dtype: str
    numel: str

    KEY_FIELDS = "name dtype numel"


@dataclass(frozen=True)
class View:
    buffer: str  # a pointer, or a scratch buffer
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_aligned: bool = False  # to 16 bytes

    KEY_FIELDS = "buffer dtype shape stride is_aligned"

    @staticmethod
    def make_contiguous(buffer: str, dtype: str, shape: tuple[int, ...]) -> "View":
        strides = tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))
        return View(buffer, dtype, shape, strides, is_aligned=True)


@dataclass(frozen=True)
class Library:
    """A library call is one call of cuBLAS, cuDNN or attention."""

    function: str  # its name under `torch.`
    operands: tuple[View, ...]
    result: View
    arguments: tuple[Any, ...] = ()  # those after the operands
    keywords: dict[str, Any] = field(default_factory=dict)
    allows_tf32: bool = False
    position: int = 0  # how many launches come before it

    KEY_FIELDS = "function operands result arguments keywords allows_tf32 position"

    @property
    def views(self) -> tuple[View, ...]:
        return (*self.operands, self.result)

    @property
    def batch(self) -> int:
        """Return the result's first dimension: a matmul's rows, or its matrices or images."""
        return self.result.shape[0]

    def find_batched(self, other: "Library") -> tuple[int, ...]:
        """Return the positions of the views whose first dimension differs in the other call."""
        pairs = enumerate(zip(self.views, other.views, strict=False))
        return tuple(at for at, (ours, theirs) in pairs if ours.shape[:1] != theirs.shape[:1])

    def with_batch(self, batch: int, batched: Collection[int]) -> "Library":
        """Return the call with another first dimension for the views at those positions."""
        *operands, result = (
            replace(view, shape=(batch, *view.shape[1:])) if at in batched else view
            for at, view in enumerate(self.views)
        )
        return replace(self, operands=tuple(operands), result=result)


@dataclass(frozen=True)
class Habits:
    """Habits are what cuDNN was seen to do in an fp32 convolution, which no argument tells."""

    declines_tf32: bool = False  # it computes in full fp32, even if TF32 is allowed
    skips_padding: bool = False  # so an infinite weight gives no NaN there


# Changes to the arithmetic that gate 1 allows only in our own templates. split-fp16 is fp16x3.
Scheme = Literal["split-fp16", "algebra"]


@dataclass(frozen=True)
class LaunchPlan:
    """A launch plan is a set of kernels, their launches and their scratch buffers."""

    source: str  # a module of jit functions
    steps: tuple[Step, ...]
    scratch: tuple[Scratch, ...] = ()
    library: Library | None = None  # comes first, and its result is a further scratch buffer
    scheme: Scheme | None = None

    KEY_FIELDS = "source steps scratch library scheme"

    @cached_property
    def code(self) -> str:
        """Return a key that is shared by the plans that differ only in their blocks and warps."""
        fixed = [
            {name: value for name, value in step.constants.items() if name not in step.tunable}
            for step in self.steps
        ]
        return codec.digest([self.source, fixed])


@dataclass(frozen=True)
class Buffer:
    dtype: str
    numel: int  # of its whole storage
    is_input: bool  # its contents before the region matter
    is_written: bool
    is_output: bool  # written, and read after the region


@dataclass(frozen=True)
class Pointer:
    buffer: int
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


@dataclass(frozen=True)
class Region:
    """A region is a run of consecutive launches, with the buffers that it reads and writes.

    It holds at most one library call. Regions may overlap.
    """

    guard: str  # exact: with `sizes`, this alone authorizes a swap
    family: str  # ignores sizes
    sizes: tuple[int, ...]  # the last is the library call's batch, if that is dynamic
    kernels: tuple[str, ...]
    baseline: LaunchPlan  # its launches alone
    buffers: tuple[Buffer, ...]
    pointers: tuple[Pointer, ...]
    starts: tuple[int, ...]  # where each occurrence begins among the capture's calls
    bytes_moved: int  # at the least, by one occurrence
    time_ms: float | None = None  # of one occurrence
    library: Library | None = None
    # The same launches at smaller sizes, largest first. Those between the cases have no starts.
    smaller: tuple["Region", ...] = ()
    bodies: tuple[str, ...] = ()  # digests of its kernels' text, which the runtime can find quickly
    sources: tuple[str, ...] = ()  # the user's lines that it comes from, as FILE:LINE, where known
    habits: Habits = Habits()  # of its library call

    @property
    def uses_tf32(self) -> bool:
        return bool(self.library and self.library.allows_tf32 and not self.habits.declines_tf32)

    @cached_property
    def id(self) -> str:
        return codec.digest([self.guard, self.sizes, *filter(None, [self.library])])

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def size_names(self) -> dict[str, int]:
        return {f"n{index}": size for index, size in enumerate(self.sizes)}

    @property
    def cases(self) -> tuple["Region", ...]:
        """Return the region at each size that the target launches it with, largest first."""
        return (self, *(each for each in self.smaller if each.starts))

    @property
    def weight(self) -> float:
        """Return the number of occurrences, weighting those at smaller sizes by their bytes."""
        below = sum(len(each.starts) * each.bytes_moved for each in self.smaller)
        return len(self.starts) + below / max(1, self.bytes_moved)

    def get_pointer(self, name: str) -> Pointer:
        return self.pointers[int(name[1:])]

    def get_buffer(self, pointer: str) -> Buffer:
        return self.buffers[self.get_pointer(pointer).buffer]

    @cached_property
    def calls(self) -> frozenset[int]:
        return frozenset(s + step for s in self.starts for step in range(len(self.kernels)))


@dataclass(frozen=True)
class Candidate:
    """A candidate is a plan for a region, with the recipe that made it. Its id hashes the plan."""

    plan: LaunchPlan
    recipe: Recipe
    description: str  # only for people to read

    @cached_property
    def id(self) -> str:
        return codec.digest(self.plan)

    @property
    def method(self) -> str:
        """Return a key that is shared by the candidates whose recipes differ only in configs."""
        rule, parameters = self.recipe.rule, {**self.recipe.parameters, "configs": None}
        return codec.digest([rule, parameters]) if rule else self.id


def count_scratch_bytes(plan: LaunchPlan, sizes: Mapping[str, int]) -> int:
    buffers = [(scratch.dtype, evaluate(scratch.numel, sizes)) for scratch in plan.scratch]
    if call := plan.library:
        buffers.append((call.result.dtype, math.prod(call.result.shape)))
    return sum(itemsize(dtype) * numel for dtype, numel in buffers)


def itemsize(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return int(bits[0]) // 8 if bits else 1


_IMPORTS = {
    r"\btriton_helpers\.": "from torch._inductor.runtime import triton_helpers",
    r"\blibdevice\.": "from torch._inductor.runtime.triton_helpers import libdevice",
    r"\btl_math\.": "from torch._inductor.runtime.triton_helpers import math as tl_math",
}


def make_module(functions: Iterable[str], about: str = "") -> str:
    """Return a plan's source: a docstring, and these jit functions under the imports they need."""
    body = "\n\n".join(functions)
    imports = [line for pattern, line in _IMPORTS.items() if re.search(pattern, body)]
    head = ["import triton", "import triton.language as tl", *imports, "", "", body]
    docstring = about.replace("\\", "/").replace('"', "'")
    return "\n".join([f'"""{docstring}"""', "", *head] if about else head)


_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def evaluate(expression: str, names: Mapping[str, object]) -> int:
    """Return the value of a restricted expression. Anything else raises ValueError."""

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name(id=name) if isinstance(known := names.get(name), int):
                return known
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -value(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](value(left), value(right))
            case ast.Call(func=ast.Name(id="cdiv"), args=[left, right], keywords=[]):
                return -(value(left) // -value(right))
        raise ValueError(f"`{expression}` is not a size expression")

    try:
        return value(ast.parse(expression, mode="eval").body)
    except (SyntaxError, ZeroDivisionError) as error:
        raise ValueError(f"`{expression}` is not a size expression") from error
