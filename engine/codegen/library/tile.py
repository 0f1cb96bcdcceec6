"""Writes a kernel that computes one tile of a library call's result, and its epilogue."""

import contextlib
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.emit.kernel import Emitter
from kernelopt.engine.codegen.ir import Axis, Dim, Index, Stage, Tiling
from kernelopt.engine.codegen.ir.values import IndexExpr, Value, Variable, op
from kernelopt.engine.codegen.library.batch import Count, is_batch
from kernelopt.engine.codegen.library.epilogue import Epilogue, Tap
from kernelopt.engine.codegen.library.template_calls import find_called
from kernelopt.engine.codegen.library.tile_config import MAX_BLOCK
from kernelopt.engine.codegen.tidy import Caption
from kernelopt.engine.codegen.tidy.formula import write_formulas
from kernelopt.engine.core.plan import Argument


class _Side(Dim):
    @property
    def max_block(self) -> int:
        """Return the largest block of any dot, since that may be longer than the axis."""
        return MAX_BLOCK


class TileKernel:
    """A tile kernel is written in order: the caller's own lines, and at last the epilogue."""

    def __init__(self, builder: PlanBuilder) -> None:
        self._builder = builder
        self._emitter = Emitter(Stage(()), Tiling((), (), (), ()))
        self._sizes: dict[str, int] = {}
        self._descriptors: list[Argument] = []

    def write(self, *lines: str) -> None:
        self._emitter.top.lines += lines

    def assign(self, text: str) -> str:
        """Write a value, and return its variable."""
        return self._emitter.code.assign(self._emitter.top, "v", text)

    @contextlib.contextmanager
    def nest(self, header: str) -> Iterator[None]:
        """Make what is written meanwhile the body of that `if` or `for`."""
        top = self._emitter.top
        lines, before, known = top.lines, len(top.lines), dict(top.names)
        yield
        top.names = known
        lines[before:] = [f"{header}:", *(textwrap.indent(x, "    ") for x in lines[before:])]

    def flatten_windows(self) -> None:
        """Have Triton join a window's loop with the dots' own, so that loads run across taps."""
        self._emitter.serial_range = "tl.range({}, flatten=True)"

    def name_pointer(self, buffer: str, name: str) -> str:
        """Return the parameter for a buffer, under this name unless it has one."""
        return self._emitter.pointers.setdefault(buffer, name)

    def name_descriptor(
        self, name: str, buffer: str, shape: tuple[Count, int], block: tuple[int, int]
    ) -> str:
        """Add a parameter through which TMA moves blocks of a dense matrix, and return it."""
        element, (rows, length) = self._builder.make_argument(name, buffer).type[1:], shape
        height = rows if isinstance(rows, int) else self._builder.write_size(rows)
        kind = f"tensordesc<{element}{list(block)}>"
        self._descriptors.append(Argument(name, kind, buffer, rows=(height, length)))
        return name

    def name_size(self, name: str, size: object) -> str:
        """Return a constant of that name for a number. A size that is code stays as it is."""
        if not isinstance(size, int):
            return str(size)
        self._sizes[name] = size
        return name

    def bind(self, name: str, axes: Sequence[Axis]) -> None:
        """Declare that the scalar of that name walks the axes."""
        self._emitter.bind(self._emitter.top, axes, name)

    def write_index(self, index: Index) -> str:
        return self._emitter.code.write_index(index, self._emitter.top)

    def finish(
        self,
        stage: Stage,
        sides: Mapping[str, Sequence[Axis]],
        loaded: Mapping[Value, str] | None = None,
        descriptors: Mapping[str, str] | None = None,
    ) -> None:
        """Write the epilogue. A side called `row` starts at `row_tile * ROW_BLOCK`, and so on.

        `loaded` has the variables of loads that are made already, and `descriptors` the parameters
        of the buffers that TMA stores.
        """
        emitter, top, descriptors = self._emitter, self._emitter.top, descriptors or {}
        top.names.update((loaded or {}).items())
        dims = tuple(_Side(tuple(axes), "block") for axes in sides.values())
        emitter.stage, emitter.tiling = stage, Tiling((), (), dims, ())
        for dim in (dim for dim in dims if is_batch(dim.axes[-1])):
            emitter.tiling = Tiling((dim,), (), dims, (), dim.extent // dim.axes[-1].extent)
        for position, (name, dim) in enumerate(zip(sides, dims, strict=True)):
            size = f"{name.upper()}_BLOCK"
            emitter.enter(top, dim, name, f"{name}_tile * {size} + ", size, position)
        by_tma = [store for store in stage.stores if store.pointer in descriptors]
        names = {descriptors[store.pointer]: emitter.emit(store.value, top) for store in by_tma}
        emitter.emit_stores([store for store in stage.stores if store not in by_tma], top)
        corner = ", ".join(f"{side}_tile * {side.upper()}_BLOCK" for side in sides)
        self.write(
            *(f"{to}.store([{corner}], {name}.to({to}.dtype))" for to, name in names.items())
        )

    def launch(
        self, caption: Caption, blocks: Mapping[str, Any], grid: object, warps: int, stages: int = 1
    ) -> None:
        body = "".join(f"    {line}\n" for line in self._emitter.top.lines)
        pointers = self._emitter.pointers
        arguments = [*self._descriptors]
        arguments += [self._builder.make_argument(name, to) for to, name in pointers.items()]
        self._builder.helpers |= dict.fromkeys(find_called(body))
        emitter, flags = self._emitter, {"sanitize_overflow": False}
        names = {argument.value: argument.name for argument in arguments}
        caption = replace(caption, formulas=write_formulas(emitter.stage, names))
        constants = {**blocks, **self._sizes, **emitter.tables}
        self._builder.add_kernel(
            caption, body, arguments, constants, [grid], warps, stages, **flags
        )


def make_tile_value(text: str, axes: Sequence[Axis], moving: Sequence[Index] = ()) -> Value:
    """Return a whole tile as a value, which is computed only once the epilogue needs it."""
    return op(text, Variable("", frozenset(axes)), *(IndexExpr(at, "tl.int32") for at in moving))


def write_moving(index: Index, moving: list[Index]) -> str:
    """Return an index for a tile value's text. One that a window's loop moves joins `moving`."""
    if not index.terms:
        return str(index.constant)
    if index not in moving:
        moving.append(index)
    return f"{{{moving.index(index) + 1}}}"


def substitute_result(
    epilogue: Epilogue, result: Callable[[Tap], Value], term: Value | None = None
) -> Stage:
    """Return the epilogue with `result(tap)`, plus any bias `term`, for each load of the result."""

    def change(old: Value, new: Value) -> Value:
        if old not in epilogue.taps:
            return new
        value = result(epilogue.taps[old])
        return op("{0} + {1}.to(tl.float32)", value, term) if term else value

    return epilogue.stage.rewrite(change)
