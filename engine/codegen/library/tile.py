"""Writes a kernel that computes one tile of a library call's result, and its epilogue."""

import contextlib
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.emit.kernel import Emitter
from kernelopt.engine.codegen.ir import Axis, Dim, Index, Stage, Tiling
from kernelopt.engine.codegen.ir.values import Value, Variable, op
from kernelopt.engine.codegen.library.batch import Count, is_batch
from kernelopt.engine.codegen.library.call_site import Epilogue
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
        self.descriptors: dict[str, Argument] = {}  # by buffer

    def write(self, *lines: str) -> None:
        self._emitter.top.lines += lines

    @contextlib.contextmanager
    def nest(self, header: str) -> Iterator[None]:
        """Make what is written meanwhile the body of that `if` or `for`."""
        lines = self._emitter.top.lines
        before = len(lines)
        yield
        lines[before:] = [f"{header}:", *(textwrap.indent(x, "    ") for x in lines[before:])]

    def name_pointer(self, buffer: str, name: str) -> str:
        """Return the parameter for a buffer, under this name unless it has one."""
        return self._emitter.pointers.setdefault(buffer, name)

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

    def finish(self, stage: Stage, sides: Mapping[str, Sequence[Axis]]) -> None:
        """Write the epilogue. A side called `row` starts at `row_tile * ROW_BLOCK`, and so on."""
        emitter, top = self._emitter, self._emitter.top
        dims = tuple(_Side(tuple(axes), "block") for axes in sides.values())
        emitter.stage, emitter.tiling = stage, Tiling((), (), dims, ())
        for dim in (dim for dim in dims if is_batch(dim.axes[-1])):
            emitter.tiling = Tiling((dim,), (), dims, (), dim.extent // dim.axes[-1].extent)
        for position, (name, dim) in enumerate(zip(sides, dims, strict=True)):
            size = f"{name.upper()}_BLOCK"
            emitter.enter(top, dim, name, f"{name}_tile * {size} + ", size, position)
        emitter.emit_stores(stage.stores, top)

    def launch(
        self, caption: Caption, blocks: Mapping[str, Any], grid: Count, warps: int, stages: int = 1
    ) -> None:
        body = "".join(f"    {line}\n" for line in self._emitter.top.lines)
        arguments = [
            self.descriptors.get(buffer) or self._builder.make_argument(name, buffer)
            for buffer, name in self._emitter.pointers.items()
        ]
        self._builder.helpers |= dict.fromkeys(find_called(body))
        emitter, flags = self._emitter, {"sanitize_overflow": False}
        caption = replace(caption, formulas=write_formulas(emitter.stage, emitter.pointers))
        constants = {**blocks, **self._sizes, **emitter.tables}
        self._builder.add_kernel(
            caption, body, arguments, constants, [grid], warps, stages, **flags
        )


def make_tile_value(text: str, axes: Sequence[Axis]) -> Value:
    """Return a whole tile as a value, which is computed only once the epilogue needs it."""
    return op(text, Variable("", frozenset(axes)))


def substitute_result(
    epilogue: Epilogue, result: Callable[[tuple[int, ...]], Value], term: Value | None = None
) -> Stage:
    """Return the epilogue with `result(tap)`, plus any bias `term`, for each load of the result."""

    def change(old: Value, new: Value) -> Value:
        if old not in epilogue.taps:
            return new
        value = result(epilogue.taps[old])
        return op("{0} + {1}.to(tl.float32)", value, term) if term else value

    return epilogue.stage.rewrite(change)
