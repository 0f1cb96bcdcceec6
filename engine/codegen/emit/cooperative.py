"""Rows too long for one program's registers, held by a team of programs and read only once.

Each program reduces its chunk, posts the state, and waits for the rest of its team. CUDA does not
promise that they run at the same time, so the wait is bounded: a program that gives up computes
every chunk's state itself. The result is the same, and the kernel cannot hang.
"""

from kernelopt.engine.codegen.emit.code import Scope
from kernelopt.engine.codegen.emit.kernel import Emitter
from kernelopt.engine.codegen.ir import values
from kernelopt.engine.codegen.ir.index import Axis, Index, extent, flattened, unflattened
from kernelopt.engine.codegen.ir.tiling import Dim, Tiling
from kernelopt.engine.codegen.ir.values import (
    IDENTITY,
    TRUE,
    Load,
    Op,
    Part,
    Position,
    Reduce,
    Stage,
    Store,
    Value,
)
from kernelopt.engine.codegen.passes.rewrites import NewScratch

MOST_POLLS = 256  # each takes about a microsecond


class TeamEmitter(Emitter):
    """The tiling's first grid dimension is the chunk, and it has no blocks in its grid."""

    def __init__(self, stage: Stage, tiling: Tiling, new_scratch: NewScratch) -> None:
        super().__init__(stage, tiling)
        self._new_scratch = new_scratch
        chunks, *others = (dim.axes for dim in tiling.grid)
        self._chunks, self._size = chunks, extent(chunks)
        self._team = flattened(axis for axes in others for axis in axes)
        self._counters: list[str] = []
        self._posts: set[str] = set()

    def clearing(self) -> Stage:
        """To launch before the kernel."""
        teams, zero = Axis("teams", extent(self._team.axes)), Position(Index(), "tl.int32")
        return Stage(tuple(Store(counter, teams.index, zero) for counter in self._counters))

    def pointer(self, buffer: str) -> str:
        if buffer in self._posts or buffer in self._counters:
            return self.pointers.setdefault(buffer, f"team_{buffer}")
        return super().pointer(buffer)

    def load_options(self, load: Load) -> list[str]:
        return ["volatile=True"] if load.pointer in self._posts else []

    def reduce(self, reduce: Reduce, scope: Scope) -> list[Value]:
        chunks = frozenset(self._chunks)
        if not chunks <= reduce.over:
            return super().reduce(reduce, scope)
        own = Reduce(reduce.kind, reduce.over - chunks, reduce.mask, reduce.arguments)
        size = self._size * extent(self._team.axes)
        posts = [self._new_scratch("float32", size).name for _ in IDENTITY[reduce.kind]]
        self._posts.update(posts)
        self._post(own, posts, flattened(self._chunks), scope)
        held = [v for v in scope.names if isinstance(v, (Load, Op)) and chunks & v.axes]
        late = scope.inner(frozenset())
        arrived = self._wait(scope)
        other = Axis(self.code.fresh("chunk"), self._size)
        theirs = values.at(own, unflattened(other.index, self._chunks))
        assert isinstance(theirs, Reduce)
        with self.serial_loop(late, [other]) as loop:
            self._post(theirs, posts, other.index, loop)
        late.lines.append("tl.debug_barrier()")
        # Loading again frees the registers for the loop above, which so costs the usual path none.
        late.lines += [f"{scope.names[value]} = {self.text(value, scope)}" for value in held]
        late.close(f"if {arrived} < {self._size}:")
        members = Dim((Axis(self.code.fresh("member"), self._size),), "whole")
        self.enter(scope, members, "m", "", str(members.largest_block), len(self.tiling.tile) - 1)
        states = tuple(
            Load(post, self._place(members.axes[0].index), TRUE, "0.0") for post in posts
        )
        return super().reduce(Reduce(reduce.kind, frozenset(members.axes), TRUE, states), scope)

    def _place(self, member: Index) -> Index:
        return self._team * self._size + member

    def _post(self, own: Reduce, posts: list[str], member: Index, scope: Scope) -> None:
        parts = enumerate(posts)
        self.store([Store(to, self._place(member), Part(own, slot)) for slot, to in parts], scope)

    def _wait(self, scope: Scope) -> str:
        self._counters.append(self._new_scratch("int32", extent(self._team.axes)).name)
        counter = f"{self.pointer(self._counters[-1])} + ({self.code.integer(self._team, scope)})"
        scope.lines.append("tl.debug_barrier()")
        arrived = self.code.assign(scope, "arrived", f"tl.atomic_add({counter}, 1) + 1")
        polls = self.code.assign(scope, "polls", "0")
        scope.lines += [
            f"while ({arrived} < {self._size}) & ({polls} < {MOST_POLLS}):",
            f'    {arrived} = tl.atomic_add({counter}, 0, sem="acquire")',
            f"    {polls} += 1",
        ]
        return arrived
