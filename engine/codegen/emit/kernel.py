"""Writes a tiled stage as a Triton function. Each value goes in the outermost loop that it can."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kernelopt.engine.codegen.emit.code import NARROW, Code, Scope, joined
from kernelopt.engine.codegen.ir import reductions, values
from kernelopt.engine.codegen.ir.index import Axis, Index, extent, unflattened
from kernelopt.engine.codegen.ir.tiling import Dim, Tiling, is_ragged
from kernelopt.engine.codegen.ir.values import (
    AND,
    COMBINE,
    IDENTITY,
    TRUE,
    WHERE,
    Checked,
    Gather,
    Load,
    NotNegative,
    Op,
    Part,
    Position,
    Reduce,
    Scan,
    Stage,
    Store,
    Unsupported,
    Value,
    Variable,
    number,
    op,
)

ACROSS = {
    "sum": "tl.sum({0}, {1}, keep_dims=True)",
    "max": "tl.reduce({0}, {1}, combine_max, keep_dims=True)",
    "fmax": "tl.reduce({0}, {1}, combine_fmax, keep_dims=True)",
    "min": "tl.reduce({0}, {1}, combine_min, keep_dims=True)",
}
# One instruction each, where Inductor's helpers take four.
COMBINERS = {f"combine_{kind}": COMBINE[kind].format("a", "b") for kind in ("max", "fmax", "min")}
SCANS = {"+": ("tl.cumsum", "0.0"), "*": ("tl.cumprod", "1.0")}


@dataclass(frozen=True)
class Kernel:
    body: str
    pointers: dict[str, str]  # its parameters, by the plan's name for each buffer
    blocks: dict[Dim, str]  # its tunable constants
    programs: str


@dataclass(frozen=True)
class _Lanes:
    """Where an axis lies in a block."""

    position: int
    size: str
    mask: Value


class Emitter:
    def __init__(self, stage: Stage, tiling: Tiling) -> None:
        self.stage, self.tiling = stage, tiling
        self.code, self.top = Code(), Scope(frozenset())
        self.pointers: dict[str, str] = {}
        self.lanes: dict[Axis, _Lanes] = {}
        self._loop = next((dim for dim in tiling.row if dim.mode == "loop"), None)
        self._row = frozenset(axis for dim in tiling.row for axis in dim.axes)
        letters = iter("XYZ")
        self._blocks = {
            dim: f"{'R' if dim.mode == 'loop' else next(letters)}BLOCK"
            for dim in reversed(tiling.tile)
            if dim.mode != "whole"
        }
        self._eviction: dict[Value, str] = {}
        self._early: list[Store] = []  # for the first loop over the row to make

    def kernel(self) -> Kernel:
        programs = self._enter_grid()
        for dim in self.tiling.row:
            if dim.mode == "whole":
                size = f"{self.code.fresh('W')}_BLOCK"
                self.top.lines.append(f"{size}: tl.constexpr = {dim.largest_block}")
                self.enter(self.top, dim, "w", "", size, self.tiling.tile.index(dim))
        looped = frozenset(self._loop.axes if self._loop else ())
        inside = [store for store in self.stage.stores if store.index.axes & looped]
        outside = [store for store in self.stage.stores if store not in inside]
        self._early = [store for store in self.stage.unreduced_stores if store in inside]
        late = [store for store in inside if store not in self._early]
        self._run_reductions(late)
        for store in outside:
            self.value(store.value, self.top)
        if inside := [store for store in inside if store in (*late, *self._early)]:
            with self._row_loop(self.top) as loop:
                self.store(inside, loop)
        self.store(outside, self.top)
        body = "".join(f"    {line}\n" for line in self.top.lines)
        return Kernel(body, self.pointers, self._blocks, programs)

    def _run_reductions(self, looped_stores: Sequence[Store]) -> None:
        """A row that will be read again is kept in cache until then."""
        reduced = {v for r in self.stage.reductions for v in values.ordered(r.children)}
        again = reduced & _needed_directly(store.value for store in looped_stores)
        self._eviction = {value: "evict_last" for value in again if self._row <= value.axes}
        for reduce in self.stage.reductions:
            if reduce.axes <= self.top.axes:
                self._state(reduce, self.top)
        self._eviction = dict.fromkeys(self._eviction, "evict_first")

    def _enter_grid(self) -> str:
        grid, lines, counts = self.tiling.grid, self.top.lines, []
        is_wide = any(dim.extent > NARROW for dim in grid)
        lines.append(f"program = tl.program_id(0){'.to(tl.int64)' if is_wide else ''}")
        for dim in grid:
            size = self._blocks.get(dim)
            end = self._end(dim)
            count = f"cdiv({end or dim.extent}, {size})" if size else end or str(_programs(dim))
            counts.append(count)
            count = count.replace("cdiv", "tl.cdiv")
            place = "program" if dim is grid[-1] else f"program % {count}"
            if size:
                start = f"{place} * {size} + "
                self.enter(self.top, dim, size[0].lower(), start, size, self.tiling.tile.index(dim))
            else:
                clamped = f"tl.minimum({place} * {dim.step}, {dim.extent - 1})"
                name = self.code.assign(self.top, "i", clamped if dim.step > 1 else place)
                self.bind(self.top, dim.axes, name)
            if dim is not grid[-1]:
                lines.append(f"program = program // {count}")
        return " * ".join(counts) or "1"

    def _end(self, dim: Dim) -> str | None:
        """Where the launch decides it."""
        per_sample = self.tiling.per_sample
        return f"samples * {per_sample}" if per_sample and dim is self.tiling.grid[-1] else None

    def bind(self, scope: Scope, axes: Sequence[Axis], name: str) -> None:
        walker = Axis(name, extent(axes))
        self.code.coordinates |= unflattened(walker.index, axes)
        scope.axes |= {walker, *axes}

    def enter(
        self, scope: Scope, dim: Dim, prefix: str, start: str, size: str, position: int
    ) -> None:
        rank = len(self.tiling.tile)
        spread = ", ".join(":" if at == position else "None" for at in range(rank))
        lanes = f"tl.arange(0, {size})" + (f"[{spread}]" if rank > 1 else "")
        name, mask = self.code.assign(scope, prefix, start + lanes), TRUE
        self.bind(scope, dim.axes, name)
        if (end := self._end(dim)) or dim.extent % dim.largest_block:
            scope.lines.append(f"{name}_ok = {name} < {end or dim.extent}")
            mask = Variable(f"{name}_ok", frozenset(dim.axes))
        self.lanes |= dict.fromkeys(dim.axes, _Lanes(position, size, mask))

    @contextlib.contextmanager
    def _row_loop(self, scope: Scope) -> Iterator[Scope]:
        assert self._loop
        loop, position = scope.inner(frozenset()), self.tiling.tile.index(self._loop)
        self.enter(loop, self._loop, "r", "start + ", "RBLOCK", position)
        yield loop
        begin, end = "0", self._loop.extent
        if is_ragged(end):  # whole blocks first, with no mask
            begin, (lanes, _, *body) = f"{end} // RBLOCK * RBLOCK", loop.lines
            name = lanes.partition(" ")[0]
            everywhere = f"{name}_ok = tl.full({name}.shape, True, tl.int1)"
            whole = Scope(loop.axes, scope, [lanes, everywhere, *body])
            whole.close(f"for start in tl.range(0, {begin}, RBLOCK):")
        loop.close(f"for start in tl.range({begin}, {end}, RBLOCK):")

    @contextlib.contextmanager
    def serial_loop(self, scope: Scope, axes: Iterable[Axis]) -> Iterator[Scope]:
        loop, name, ordered = scope.inner(frozenset()), self.code.fresh("k"), sorted(axes)
        self.bind(loop, ordered, name)
        yield loop
        loop.close(f"for {name} in range({extent(ordered)}):")

    def masked(self, mask: Value, axes: Iterable[Axis]) -> Value:
        for each in dict.fromkeys(self.lanes[a].mask for a in sorted(axes) if a in self.lanes):
            mask = op(AND, mask, each)
        return mask

    def shape(self, axes: Iterable[Axis]) -> str:
        sizes = {self.lanes[a].position: self.lanes[a].size for a in axes if a in self.lanes}
        return f"[{', '.join(sizes.get(at, '1') for at in range(len(self.tiling.tile)))}]"

    def pointer(self, buffer: str) -> str:
        if buffer not in self.pointers:
            is_written = any(store.pointer == buffer for store in self.stage.stores)
            self.pointers[buffer] = self.code.fresh("out_ptr" if is_written else "in_ptr")
        return self.pointers[buffer]

    def address(self, buffer: str, index: Index, scope: Scope, *, as_block: bool) -> str:
        narrow, wide = self.code.terms(index, scope)
        if as_block and index.axes.isdisjoint(self.lanes):
            narrow.append(f"tl.zeros({self.shape(())}, tl.int32)")
        offsets = [f"({joined(terms)})" for terms in (wide, narrow) if terms]
        return " + ".join([self.pointer(buffer), *offsets])

    def store(self, stores: Sequence[Store], scope: Scope) -> None:
        names = [self.value(store.value, scope) for store in stores]
        if len(self.stage.stores) > 1 and any(s.pointer in self.stage.in_place for s in stores):
            # Warps may each load a copy of one element, for another store, and some run late.
            scope.lines.append("tl.debug_barrier()")
        for store, name in zip(stores, names, strict=True):
            address = self.address(store.pointer, store.index, scope, as_block=True)
            mask = self.masked(store.mask, store.index.axes)
            masking = "" if mask is TRUE else f", {self.value(mask, scope)}"
            scope.lines.append(f"tl.store({address}, {name}{masking})")

    def value(self, value: Value, scope: Scope) -> str:
        if isinstance(value, Variable):
            return value.name
        scope = scope.outermost(value.axes)
        if isinstance(value, Part):
            return self.value(self._state(value.of, scope)[value.slot], scope)
        if value not in scope.names:
            scope.names[value] = self.code.assign(scope, "v", self.text(value, scope))
        return scope.names[value]

    def text(self, value: Value, scope: Scope) -> str:
        match value:
            case Op():
                return value.template.format(*(self.value(v, scope) for v in value.arguments))
            case Position() if not value.index.terms:
                return f"tl.full([], {value.index.constant}, {value.dtype})"
            case Position():
                return f"tl.cast({self.code.integer(value.index, scope)}, {value.dtype})"
            case NotNegative(index=Index(terms=terms, constant=constant)):
                if all(factor < 0 for _, factor in terms):
                    return f"{self.code.integer(Index(terms) * -1, scope)} < {constant + 1}"
                return f"{self.code.integer(Index(terms), scope)} >= {-constant}"
            case Load():
                return self._load(value, scope)
            case Checked():
                self._assert_in_bounds(value, scope)
                return self.value(value.index, scope)
            case Scan():
                return self._scan(value, scope)
        raise TypeError(value)

    def _load(self, load: Load, scope: Scope) -> str:
        mask = self.masked(load.mask, load.address_axes)
        as_block = mask is not TRUE
        arguments = [self.address(load.pointer, load.index, scope, as_block=as_block)]
        if isinstance(load, Gather):
            self._assert_in_bounds(load, scope)
            arguments[0] += f" + {self.value(load.offset, scope)}"
        arguments += [self.value(mask, scope), load.other] if as_block else []
        return f"tl.load({', '.join([*arguments, *self.load_options(load)])})"

    def _assert_in_bounds(self, use: Gather | Checked, scope: Scope) -> None:
        if use.in_bounds is TRUE:
            return
        mask = self.masked(use.mask, use.in_bounds.axes | use.mask.axes)
        holds = use.in_bounds if mask is TRUE else op("{0} | ~{1}", use.in_bounds, mask)
        line = f'tl.device_assert({self.value(holds, scope)}, "index out of bounds")'
        if line not in (lines := scope.outermost(holds.axes).lines):
            lines.append(line)

    def load_options(self, load: Load) -> list[str]:
        return [f'eviction_policy="{self._eviction[load]}"'] if load in self._eviction else []

    def _scan(self, scan: Scan, scope: Scope) -> str:
        (function, start), lanes = SCANS[scan.operator], self.lanes[scan.along]
        shape = self.shape(scan.axes)
        spread = f"tl.broadcast_to({self.value(scan.argument, scope)}, {shape})"
        text = f"{function}({spread}, {lanes.position})"
        if not self._loop:
            return text
        before = f"tl.full({self.shape(scan.axes - {scan.along})}, {start}, tl.float32)"
        carry = self.code.assign(self.top, "carry", before)
        name = self.code.assign(scope, "v", f"{carry} {scan.operator} {text}")
        is_last = f"{self.code.integer(scan.along.index, scope)} == start + RBLOCK - 1"
        last = f"tl.where({is_last}, {name}, 0.0)"
        scope.lines.append(f"{carry} = {ACROSS['sum'].format(last, lanes.position)}")
        return name

    def _state(self, reduce: Reduce, scope: Scope) -> list[Value]:
        scope = scope.outermost(reduce.axes)
        if reduce not in scope.states:
            scope.states[reduce] = self.reduce(reduce, scope)
        return scope.states[reduce]

    def reduce(self, reduce: Reduce, scope: Scope) -> list[Value]:
        if not reduce.over <= self.top.axes:
            self._in_loop(self._peers(reduce, scope), scope)
            return scope.states[reduce]
        if reduce.kind in COMBINE:
            return [Variable(self._across_lanes(reduce, scope), reduce.axes)]
        return reductions.in_passes(reduce)

    def _across_lanes(self, reduce: Reduce, scope: Scope) -> str:
        valid = self.masked(reduce.mask, reduce.over)
        term = op(WHERE, valid, reduce.arguments[0], number(IDENTITY[reduce.kind][0]))
        text = self.value(term, scope)
        if not reduce.over <= term.axes:
            text = f"tl.broadcast_to({text}, {self.shape(term.axes | reduce.over)})"
        for position in sorted({self.lanes[axis].position for axis in reduce.over}):
            text = self.code.assign(scope, "v", ACROSS[reduce.kind].format(text, position))
        return text

    def _peers(self, reduce: Reduce, scope: Scope) -> list[Reduce]:
        """With the others over the same axes that wait for nothing, to share one loop."""

        def is_ready(other: Reduce) -> bool:
            inside = (v for v in values.ordered(other.children) if isinstance(v, Reduce))
            return all(v.over != reduce.over or v in scope.states for v in inside)

        alike = [r for r in self.stage.reductions if r.over == reduce.over and r is not reduce]
        waiting = [r for r in alike if r.axes <= scope.axes and r not in scope.states]
        return [reduce, *(r for r in waiting if scope.outermost(r.axes) is scope and is_ready(r))]

    def _in_loop(self, group: list[Reduce], scope: Scope) -> None:
        over = group[0].over
        if any(reduce.merges for reduce in group):
            raise Unsupported("whole states are merged only in one block")
        is_row = over == self._row
        looped = over - scope.axes
        with self._row_loop(scope) if is_row else self.serial_loop(scope, over) as loop:
            states = {reduce: self._accumulate(reduce, loop, looped) for reduce in group}
            if is_row and scope is self.top:
                self.store(self._early, loop)
                self._early = []
        # After the loop, an accumulator's lanes are one more axis, with nothing past its end.
        lanes = Axis(self.code.fresh("lanes"), 2).axes if is_row else frozenset()
        for axis in lanes:
            looping = self.lanes[min(looped)]
            self.lanes[axis] = _Lanes(looping.position, looping.size, TRUE)
            self.top.axes |= lanes
        for reduce, state in states.items():
            parts: list[Value] = [
                Variable(name, axes - looped | (lanes if axes & looped else set()))
                for name, axes in state
            ]
            if is_row:
                merging = Reduce(reduce.kind, over - looped | lanes, TRUE, tuple(parts))
                parts = self.reduce(merging, scope)
            elif reduce.kind == "softmax":  # inf - inf, which only merging would meet
                parts[1] = op('tl.where({0} == float("inf"), float("nan"), {1})', *parts)
            scope.states[reduce] = parts

    def _accumulate(
        self, reduce: Reduce, loop: Scope, looped: frozenset[Axis]
    ) -> list[tuple[str, frozenset[Axis]]]:
        assert loop.parent
        valid = self.masked(reduce.mask, looped)
        shapes = [reduce.axes | reduce.over] * len(IDENTITY[reduce.kind])
        if reduce.kind == "moments":  # lanes that see as many elements share one count
            shapes[-1] = valid.axes
        names = [
            self.code.assign(
                loop.parent, "acc", f"tl.full({self.shape(axes)}, {start}, tl.float32)"
            )
            for axes, start in zip(shapes, IDENTITY[reduce.kind], strict=True)
        ]
        before = [Variable(name, looped) for name in names]
        after = reductions.stepped(reduce.kind, before, reduce.arguments)
        updates = [
            self.value(op(WHERE, valid, *pair), loop) for pair in zip(after, before, strict=True)
        ]
        loop.lines += [f"{name} = {update}" for name, update in zip(names, updates, strict=True)]
        return list(zip(names, shapes, strict=True))


def _programs(dim: Dim) -> int:
    return -((dim.extent + dim.step - 1) // -dim.step)


def _needed_directly(roots: Iterable[Value]) -> set[Value]:
    """Other than through a reduction."""
    found: set[Value] = set()
    waiting = list(roots)
    while waiting:
        if (value := waiting.pop()) not in found and not isinstance(value, Reduce):
            found.add(value)
            waiting += value.children
    return found
