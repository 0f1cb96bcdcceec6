"""Spreads a long row over the registers of several programs, so that a norm reads it once.

Each program reduces its chunk, publishes the state, and waits for the row's other programs. CUDA
does not promise that they run at the same time, so the wait is bounded: a program that gives up
computes every chunk's state itself. The result is the same, and the kernel cannot hang.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from kernelopt.engine.codegen.emit.builder import PlanBuilder
from kernelopt.engine.codegen.emit.code import Scope
from kernelopt.engine.codegen.emit.kernel import Emitter, Kernel
from kernelopt.engine.codegen.ir import Dim, Layout, Stage, Store, Tiling, require, values
from kernelopt.engine.codegen.ir.index import Axis, Index, extent, flatten, unflatten
from kernelopt.engine.codegen.ir.operators import IDENTITY
from kernelopt.engine.codegen.ir.values import TRUE, IndexExpr, Load, Op, Reduce, Value
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.schedules.schedule import Schedule, make_schedule
from kernelopt.engine.core.plan import Region

MIN_ROW = 16384
CHUNKS = (2048, 4096, 8192)
MAX_PROGRAMS = 128  # for one row, so that they fit on the GPU beside other streams' work
MAX_POLLS = 256  # each takes about a microsecond


def apply(region: Region, stage: Stage) -> Iterator[Schedule]:
    layout = Layout(stage)
    require(stage.reductions and layout.row <= stage.axes, "it does not read a reduced row again")
    require(not stage.in_place, "it works in place")
    require(not layout.find_interleaved(), "its rows are interleaved in memory")
    require(extent(layout.row) >= MIN_ROW, "its rows are short")
    require(all(r.over == layout.row for r in stage.reductions), "it reduces over other axes too")
    axis = layout.longest_row_axis
    lengths = [n for n in CHUNKS if n < axis.extent and extent(layout.row) <= n * MAX_PROGRAMS]
    require(lengths, "no chunk size suits its row")
    for length in lengths:
        pieces, chunk, within = rewrites.cut_into_chunks(stage, axis, length)
        builder, row = PlanBuilder(region), Dim((within,), "whole")
        others = [Dim((each,), "program") for each in layout.order(layout.outer)]
        # The row's other axes, such as a group's channels, only make for more chunks.
        chunks = Dim((chunk, *sorted(layout.row - {axis})), "program")
        emitter = partial(CooperativeEmitter, add_scratch=builder.add_scratch)
        builder.add_stage(pieces, Tiling((chunks, *others), (row,), (row,), ()), emitter)
        yield make_schedule(builder, ((length, 32), (length, 64)), chunk=length)


class CooperativeEmitter(Emitter):
    """This emitter's grid starts with the chunks, and has no block dimension."""

    def __init__(self, stage: Stage, tiling: Tiling, add_scratch: rewrites.AddScratch) -> None:
        super().__init__(stage, tiling)
        self._add_scratch = add_scratch
        chunks, *others = (dim.axes for dim in tiling.grid)
        self._chunks, self._size = chunks, extent(chunks)
        self._row_index = flatten(axis for axes in others for axis in axes)
        self._counters: list[str] = []
        self._partials: set[str] = set()

    def emit_kernel(self) -> Kernel:
        """Return the kernel, with a setup stage that zeroes its counters."""
        kernel, rows = super().emit_kernel(), Axis("rows", extent(self._row_index.axes))
        zeros = (Store(each, rows.index, IndexExpr(Index(), "tl.int32")) for each in self._counters)
        return replace(kernel, setup=Stage(tuple(zeros)))

    def name_pointer(self, buffer: str) -> str:
        if buffer in self._partials or buffer in self._counters:
            return self.pointers.setdefault(buffer, f"team_{buffer}")
        return super().name_pointer(buffer)

    def list_load_options(self, load: Load) -> list[str]:
        return ["volatile=True"] if load.pointer in self._partials else []

    def emit_reduce(self, reduce: Reduce, scope: Scope) -> list[Value]:
        chunks = frozenset(self._chunks)
        if not chunks <= reduce.over:
            return super().emit_reduce(reduce, scope)
        own = Reduce(reduce.kind, reduce.over - chunks, reduce.mask, reduce.arguments)
        size = self._size * extent(self._row_index.axes)
        partials = [self._add_scratch("float32", size) for _ in IDENTITY[reduce.kind]]
        self._partials.update(partials)
        self._publish(own, partials, flatten(self._chunks), scope)
        held = [v for v in scope.names if isinstance(v, (Load, Op)) and chunks & v.axes]
        late = Scope(scope.axes, scope)
        arrived = self._wait(scope)
        other = Axis(self.code.make_name("chunk"), self._size)
        theirs = values.evaluate_at(own, unflatten(other.index, self._chunks))
        assert isinstance(theirs, Reduce)
        with self.serial_loop(late, [other]) as loop:
            self._publish(theirs, partials, other.index, loop)
        late.lines.append("tl.debug_barrier()")
        # Loading again frees the registers for the loop above, which so costs the usual path none.
        late.lines += [f"{scope.names[value]} = {self.write_value(value, scope)}" for value in held]
        late.close(f"if {arrived} < {self._size}:")
        members = Dim((Axis(self.code.make_name("member"), self._size),), "whole")
        self.enter(scope, members, "m", "", str(members.max_block), len(self.tiling.tile) - 1)
        place = self._locate(members.axes[0].index)
        states = tuple(Load(partial, place, TRUE, "0.0") for partial in partials)
        merged = Reduce(reduce.kind, frozenset(members.axes), TRUE, states)
        return super().emit_reduce(merged, scope)

    def _locate(self, member: Index) -> Index:
        return self._row_index * self._size + member

    def _publish(self, own: Reduce, partials: list[str], member: Index, scope: Scope) -> None:
        pairs = zip(partials, own.parts, strict=True)
        self.emit_stores([Store(to, self._locate(member), part) for to, part in pairs], scope)

    def _wait(self, scope: Scope) -> str:
        self._counters.append(self._add_scratch("int32", extent(self._row_index.axes)))
        row = self.code.write_index(self._row_index, scope)
        counter = f"{self.name_pointer(self._counters[-1])} + ({row})"
        scope.lines.append("tl.debug_barrier()")
        arrived = self.code.assign(scope, "arrived", f"tl.atomic_add({counter}, 1) + 1")
        polls = self.code.assign(scope, "polls", "0")
        scope.lines += [
            f"while ({arrived} < {self._size}) & ({polls} < {MAX_POLLS}):",
            f'    {arrived} = tl.atomic_add({counter}, 0, sem="acquire")',
            f"    {polls} += 1",
        ]
        return arrived
