"""Writes a kernel that computes one tile of a library call's result, and its epilogue."""

import contextlib
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelopt.engine.codegen.emit.kernel import Emitter
from kernelopt.engine.codegen.ir.index import Axis, Index
from kernelopt.engine.codegen.ir.tiling import Dim, Tiling
from kernelopt.engine.codegen.ir.values import TRUE, Load, Stage, Store, Value, Variable, op
from kernelopt.engine.codegen.library.assembly import Assembly
from kernelopt.engine.codegen.library.call_site import Epilogue
from kernelopt.engine.core.plan import Argument

LARGEST_BLOCK = 1024  # an axis that is a multiple of it gets no mask


@dataclass(frozen=True)
class _Side(Dim):
    @property
    def largest_block(self) -> int:
        """A dot's block can be longer than the axis, which must then be masked."""
        return LARGEST_BLOCK


@dataclass(frozen=True)
class Lanes:
    """One side of the tile: its axes, the first fastest, and the text of its start and size."""

    name: str
    axes: tuple[Axis, ...]
    start: str
    size: str


class Tile:
    """Lines are written in order: the caller's own, and at last those of `finish`."""

    def __init__(self, assembly: Assembly) -> None:
        self._assembly = assembly
        self._emitter = Emitter(Stage(()), Tiling((), (), (), ()))
        self.descriptors: dict[str, Argument] = {}  # by buffer

    def write(self, *lines: str) -> None:
        self._emitter.top.lines += lines

    @contextlib.contextmanager
    def under(self, header: str) -> Iterator[None]:
        """What is written meanwhile is the body of that `if` or `for`."""
        lines = self._emitter.top.lines
        before = len(lines)
        yield
        lines[before:] = [f"{header}:", *(textwrap.indent(x, "    ") for x in lines[before:])]

    def pointer(self, buffer: str, name: str) -> str:
        """The parameter for a buffer, under this name unless it has one."""
        return self._emitter.pointers.setdefault(buffer, name)

    def bind(self, name: str, axes: Sequence[Axis]) -> None:
        """The scalar of that name walks the axes."""
        self._emitter.bind(self._emitter.top, axes, name)

    def integer(self, index: Index) -> str:
        return self._emitter.code.integer(index, self._emitter.top)

    def finish(self, stage: Stage, sides: tuple[Lanes, Lanes]) -> None:
        emitter, top = self._emitter, self._emitter.top
        dims = tuple(_Side(side.axes, "block") for side in sides)
        emitter.stage, emitter.tiling = stage, Tiling((), (), dims, ())
        for position, (side, dim) in enumerate(zip(sides, dims, strict=True)):
            emitter.enter(top, dim, side.name, f"{side.start} + ", side.size, position)
        emitter.store(stage.stores, top)

    def launch(
        self, title: str, constants: Mapping[str, Any], programs: int, warps: int, stages: int = 1
    ) -> None:
        body = "".join(f"    {line}\n" for line in self._emitter.top.lines)
        arguments = [
            self.descriptors.get(buffer) or self._assembly.argument(name, buffer)
            for buffer, name in self._emitter.pointers.items()
        ]
        self._assembly.launch(
            title, body, arguments, constants, (programs,), warps=warps, stages=stages
        )


def computed(text: str, axes: Sequence[Axis]) -> Value:
    """A whole tile, which is computed only once the epilogue needs it."""
    return op(text, Variable("", frozenset(axes)))


def with_result(
    epilogue: Epilogue, result: Callable[[tuple[int, ...]], Value], term: Value | None = None
) -> Stage:
    """With `result(tap)`, plus any term such as a bias, in the place of each load of the result."""

    def change(old: Value, new: Value) -> Value:
        if old not in epilogue.taps:
            return new
        value = result(epilogue.taps[old])
        return op("{0} + {1}.to(tl.float32)", value, term) if term else value

    return epilogue.stage.changed(change)


def placed(stage: Stage, places: Mapping[Axis, Index], valid: Value = TRUE) -> Stage:
    """At other indices, which mean something only where `valid` holds."""

    def masked(old: Value, new: Value) -> Value:
        return new.only_where(valid) if isinstance(new, Load) and new.axes & valid.axes else new

    moved = stage.changed(masked, lambda index: index.substituted(places))
    return Stage(tuple(Store(s.pointer, s.index, s.value, valid) for s in moved.stores))
