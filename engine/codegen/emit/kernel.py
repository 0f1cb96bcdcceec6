"""Writes a tiled stage as a Triton function. Each value is hoisted out of every loop it can be."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kernelopt.engine.codegen.emit.code import MAX_INT32_OFFSET, Code, Scope, write_sum
from kernelopt.engine.codegen.emit.folds import Fold, find_fold
from kernelopt.engine.codegen.ir import Stage, Store, reductions, require, values
from kernelopt.engine.codegen.ir.index import Axis, Index, cdiv, extent, unflatten
from kernelopt.engine.codegen.ir.operators import COMBINE, IDENTITY, Operator
from kernelopt.engine.codegen.ir.tiling import Dim, Tiling, is_ragged
from kernelopt.engine.codegen.ir.values import TRUE, Gather, Load, Reduce, Value, Variable, op

REDUCE_CALLS = {
    "sum": "tl.sum({0}, {1}, keep_dims=True)",
    "max": "tl.reduce({0}, {1}, combine_max, keep_dims=True)",
    "fmax": "tl.reduce({0}, {1}, combine_fmax, keep_dims=True)",
    "min": "tl.reduce({0}, {1}, combine_min, keep_dims=True)",
}
# One instruction each, where Inductor's helpers take four.
COMBINERS = {f"combine_{k}": COMBINE[k].value.format("a", "b") for k in COMBINE if k != "sum"}
SCANS = {"+": ("tl.cumsum", "0.0"), "*": ("tl.cumprod", "1.0")}


@dataclass(frozen=True)
class Kernel:
    body: str
    pointers: dict[str, str]  # its parameters, by the plan's name for each buffer
    blocks: dict[Dim, str]  # its tunable constants
    programs: str  # the size of its grid
    tables: dict[str, tuple[int, ...]]  # its other constants
    setup: Stage | None = None  # what must be launched before it


@dataclass(frozen=True)
class _Lanes:
    """Lanes place an axis in the tile: its dimension, that dimension's size, and its mask."""

    position: int
    size: str
    mask: Value


class Emitter:
    """An emitter writes the body of one kernel. Subclasses change how it loads or reduces."""

    rolls_folds = True
    serial_range = "range({})"

    def __init__(self, stage: Stage, tiling: Tiling) -> None:
        self.stage, self.tiling = stage, tiling
        self.code, self.top = Code(), Scope(frozenset())
        self.pointers: dict[str, str] = {}
        self.tables: dict[str, tuple[int, ...]] = {}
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
        self._moving: dict[Load, tuple[int, str]] = {}  # in a fold: its farthest offset, and code
        self._early: list[Store] = []  # for the first loop over the row to make

    def emit_kernel(self) -> Kernel:
        programs = self._enter_grid()
        for dim in self.tiling.row:
            if dim.mode == "whole":
                size = f"{self.code.make_name('W')}_BLOCK"
                self.top.lines.append(f"{size}: tl.constexpr = {dim.max_block}")
                self.enter(self.top, dim, "w", "", size, self.tiling.tile.index(dim))
        looped = frozenset(self._loop.axes if self._loop else ())
        inside = [store for store in self.stage.stores if store.index.axes & looped]
        outside = [store for store in self.stage.stores if store not in inside]
        self._early = [store for store in self.stage.unreduced_stores if store in inside]
        late = [store for store in inside if store not in self._early]
        self._run_reductions(late)
        for store in outside:
            self.emit(store.value, self.top)
        if inside := [store for store in inside if store in (*late, *self._early)]:
            with self._row_loop(self.top) as loop:
                self.emit_stores(inside, loop)
        self.emit_stores(outside, self.top)
        body = "".join(f"    {line}\n" for line in self.top.lines)
        return Kernel(body, self.pointers, self._blocks, programs, self.tables)

    def _run_reductions(self, looped_stores: Sequence[Store]) -> None:
        """Emit the reductions. A row that will be read again is kept in cache until then."""
        reduced = {v for r in self.stage.reductions for v in values.toposort(r.children)}
        stored = (store.value for store in looped_stores)
        again = reduced.intersection(values.toposort(stored, into_reductions=False))
        self._eviction = {value: "evict_last" for value in again if self._row <= value.axes}
        for reduce in self.stage.reductions:
            if reduce.axes <= self.top.axes:
                self._emit_state(reduce, self.top)
        self._eviction = dict.fromkeys(self._eviction, "evict_first")

    def _enter_grid(self) -> str:
        grid, lines, counts = self.tiling.grid, self.top.lines, []
        is_wide = any(dim.extent > MAX_INT32_OFFSET for dim in grid)
        lines.append(f"program = tl.program_id(0){'.to(tl.int64)' if is_wide else ''}")
        for dim in grid:
            size, end = self._blocks.get(dim), self._write_end(dim)
            steps = str(cdiv(dim.extent + dim.step - 1, dim.step))
            count = f"cdiv({end or dim.extent}, {size})" if size else end or steps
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

    def _write_end(self, dim: Dim) -> str | None:
        """Return the end of the dimension if the launch's batch size decides it."""
        per_sample = self.tiling.per_sample
        return f"samples * {per_sample}" if per_sample and dim is self.tiling.grid[-1] else None

    def bind(self, scope: Scope, axes: Sequence[Axis], name: str) -> None:
        walker = Axis(name, extent(axes))
        self.code.coordinates |= unflatten(walker.index, axes)
        scope.axes |= {walker, *axes}

    def enter(
        self, scope: Scope, dim: Dim, prefix: str, start: str, size: str, position: int
    ) -> None:
        rank = len(self.tiling.tile)
        expanded = ", ".join(":" if at == position else "None" for at in range(rank))
        lanes = f"tl.arange(0, {size})" + (f"[{expanded}]" if rank > 1 else "")
        name, mask = self.code.assign(scope, prefix, start + lanes), TRUE
        self.bind(scope, dim.axes, name)
        if (end := self._write_end(dim)) or dim.extent % dim.max_block:
            scope.lines.append(f"{name}_ok = {name} < {end or dim.extent}")
            mask = Variable(f"{name}_ok", frozenset(dim.axes))
        self.lanes |= dict.fromkeys(dim.axes, _Lanes(position, size, mask))

    @contextlib.contextmanager
    def _row_loop(self, scope: Scope) -> Iterator[Scope]:
        assert self._loop
        loop, position = Scope(scope.axes, scope), self.tiling.tile.index(self._loop)
        self.enter(loop, self._loop, "r", "start + ", "RBLOCK", position)
        yield loop
        begin, end, stages = "0", self._loop.extent, self._loop.stages
        step = f"RBLOCK, num_stages={stages}" if stages > 1 else "RBLOCK"
        if is_ragged(end):  # whole blocks first, with no mask
            begin, (lanes, _, *body) = f"{end} // RBLOCK * RBLOCK", loop.lines
            name = lanes.partition(" ")[0]
            everywhere = f"{name}_ok = tl.full({name}.shape, True, tl.int1)"
            whole = Scope(loop.axes, scope, [lanes, everywhere, *body])
            whole.close(f"for start in tl.range(0, {begin}, {step}):")
        loop.close(f"for start in tl.range({begin}, {end}, {step}):")

    @contextlib.contextmanager
    def serial_loop(self, scope: Scope, axes: Iterable[Axis]) -> Iterator[Scope]:
        loop, name, ordered = Scope(scope.axes, scope), self.code.make_name("k"), sorted(axes)
        self.bind(loop, ordered, name)
        yield loop
        loop.close(f"for {name} in {self.serial_range.format(extent(ordered))}:")

    def add_lane_masks(self, mask: Value, axes: Iterable[Axis]) -> Value:
        for each in dict.fromkeys(self.lanes[a].mask for a in sorted(axes) if a in self.lanes):
            mask = op(Operator.AND, mask, each)
        return mask

    def write_shape(self, axes: Iterable[Axis]) -> str:
        sizes = {self.lanes[a].position: self.lanes[a].size for a in axes if a in self.lanes}
        return f"[{', '.join(sizes.get(at, '1') for at in range(len(self.tiling.tile)))}]"

    def name_pointer(self, buffer: str) -> str:
        if buffer not in self.pointers:
            is_written = any(store.pointer == buffer for store in self.stage.stores)
            self.pointers[buffer] = self.code.make_name("out_ptr" if is_written else "in_ptr")
        return self.pointers[buffer]

    def write_address(
        self, buffer: str, index: Index, scope: Scope, *, as_block: bool, constant: str = ""
    ) -> str:
        """Return the address. `constant` is code that stands in for the index's constant."""
        narrow, wide = self.code.write_terms(index, scope)
        if constant:
            narrow[-1] = constant
        if as_block and index.axes.isdisjoint(self.lanes):
            narrow.append(f"tl.zeros({self.write_shape(())}, tl.int32)")
        offsets = [f"({write_sum(terms)})" for terms in (wide, narrow) if terms]
        return " + ".join([self.name_pointer(buffer), *offsets])

    def emit_stores(self, stores: Sequence[Store], scope: Scope) -> None:
        names = [self.emit(store.value, scope) for store in stores]
        if len(self.stage.stores) > 1 and any(s.pointer in self.stage.in_place for s in stores):
            # Warps may each load a copy of one element, for another store, and some run late.
            scope.lines.append("tl.debug_barrier()")
        for store, name in zip(stores, names, strict=True):
            address = self.write_address(store.pointer, store.index, scope, as_block=True)
            mask = self.add_lane_masks(store.mask, store.index.axes)
            masking = "" if mask is TRUE else f", {self.emit(mask, scope)}"
            scope.lines.append(f"tl.store({address}, {name}{masking})")

    def emit(self, value: Value, scope: Scope) -> str:
        """Emit the value unless the scope has it already, and return its variable."""
        if isinstance(value, Variable):
            return value.name
        scope = scope.find_outermost(value.axes)
        if isinstance(value, values.Part):
            return self.emit(self._emit_state(value.of, scope)[value.slot], scope)
        if value not in scope.names:
            fold = find_fold(value) if self.rolls_folds and scope is self.top else None
            text = self._write_fold(fold) if fold else self.write_value(value, scope)
            scope.names[value] = self.code.assign(scope, "v", text)
        return scope.names[value]

    def _write_fold(self, fold: Fold) -> str:
        """Write a loop that Triton unrolls into the same tree, with a stack for its subtrees."""
        term, stack, merge = map(self.code.make_name, ("term", "subtrees", "_merge"))
        for load, offsets in fold.offsets.items():
            first, step = offsets[0], offsets[1] - offsets[0]
            if offsets == tuple(first + at * step for at in range(len(offsets))):
                code = f"({first} + {step} * {term})" if first else f"{step} * {term}"
            else:
                code = f"{self._add_table('OFFSETS', offsets)}[{term}]"
            self._moving[load] = max(offsets, key=abs), code
        known = {it: name for it, name in self.top.names.items() if it not in fold.varying}
        loop = Scope(self.top.axes, names=known)
        element, merges = self.emit(fold.terms[0], loop), self._add_table("MERGES", fold.merges)
        self._moving = {}
        merged = fold.operator.value.format(f"{stack}[-2]", f"{stack}[-1]")
        self.top.lines += [
            f"{stack} = ()",
            f"for {term} in tl.static_range({len(fold.terms)}):",
            *(f"    {line}" for line in loop.lines),
            f"    {stack} += ({element},)",
            f"    for {merge} in tl.static_range(tl.constexpr({merges}[{term}])):",
            f"        {stack} = {stack}[:-2] + ({merged},)",
        ]
        return f"{stack}[0]"

    def _add_table(self, kind: str, table: tuple[int, ...]) -> str:
        names = [name for name in self.tables if name.startswith(kind)]
        new = f"{kind}_{len(names) + 1}" if names else kind
        name = next((name for name in names if self.tables[name] == table), new)
        self.tables[name] = table
        return name

    def write_value(self, value: Value, scope: Scope) -> str:
        match value:
            case values.Op():
                return value.render([self.emit(argument, scope) for argument in value.arguments])
            case values.IndexExpr() if not value.index.terms:
                return f"tl.full([], {value.index.constant}, {value.dtype})"
            case values.IndexExpr():
                return f"tl.cast({self.code.write_index(value.index, scope)}, {value.dtype})"
            case values.NotNegative(index=Index(terms=terms, constant=constant)):
                if all(factor < 0 for _, factor in terms):
                    return f"{self.code.write_index(Index(terms) * -1, scope)} < {constant + 1}"
                return f"{self.code.write_index(Index(terms), scope)} >= {-constant}"
            case Load():
                return self._write_load(value, scope)
            case values.BoundsCheck():
                self._assert_in_bounds(value, scope)
                return self.emit(value.index, scope)
            case values.Scan():
                return self._write_scan(value, scope)
        raise TypeError(value)

    def _write_load(self, load: Load, scope: Scope) -> str:
        mask = self.add_lane_masks(load.mask, load.address_axes)
        as_block = mask is not TRUE
        farthest, code = self._moving.get(load, (load.index.constant, ""))
        index = Index(load.index.terms, farthest)
        address = self.write_address(load.pointer, index, scope, as_block=as_block, constant=code)
        arguments = [address]
        if isinstance(load, Gather):
            self._assert_in_bounds(load, scope)
            arguments[0] += f" + {self.emit(load.offset, scope)}"
        arguments += [self.emit(mask, scope), load.other] if as_block else []
        return f"tl.load({', '.join([*arguments, *self.list_load_options(load)])})"

    def _assert_in_bounds(self, use: Gather | values.BoundsCheck, scope: Scope) -> None:
        if use.in_bounds is TRUE:
            return
        mask = self.add_lane_masks(use.mask, use.in_bounds.axes | use.mask.axes)
        holds = use.in_bounds if mask is TRUE else op("{0} | ~{1}", use.in_bounds, mask)
        line = f'tl.device_assert({self.emit(holds, scope)}, "index out of bounds")'
        if line not in (lines := scope.find_outermost(holds.axes).lines):
            lines.append(line)

    def list_load_options(self, load: Load) -> list[str]:
        return [f'eviction_policy="{self._eviction[load]}"'] if load in self._eviction else []

    def _write_scan(self, scan: values.Scan, scope: Scope) -> str:
        (function, start), lanes = SCANS[scan.operator], self.lanes[scan.along]
        shape = self.write_shape(scan.axes)
        expanded = f"tl.broadcast_to({self.emit(scan.argument, scope)}, {shape})"
        text = f"{function}({expanded}, {lanes.position})"
        if not self._loop:
            return text
        before = f"tl.full({self.write_shape(scan.axes - {scan.along})}, {start}, tl.float32)"
        carry = self.code.assign(self.top, "carry", before)
        name = self.code.assign(scope, "v", f"{carry} {scan.operator} {text}")
        is_last = f"{self.code.write_index(scan.along.index, scope)} == start + RBLOCK - 1"
        last = f"tl.where({is_last}, {name}, 0.0)"
        scope.lines.append(f"{carry} = {REDUCE_CALLS['sum'].format(last, lanes.position)}")
        return name

    def _emit_state(self, reduce: Reduce, scope: Scope) -> list[Value]:
        scope = scope.find_outermost(reduce.axes)
        if reduce not in scope.states:
            scope.states[reduce] = self.emit_reduce(reduce, scope)
        return scope.states[reduce]

    def emit_reduce(self, reduce: Reduce, scope: Scope) -> list[Value]:
        if not reduce.over <= self.top.axes:
            self._reduce_in_loop(self._find_peers(reduce, scope), scope)
            return scope.states[reduce]
        if reduce.kind in COMBINE:
            return [Variable(self._reduce_lanes(reduce, scope), reduce.axes)]
        return reductions.expand_to_passes(reduce)

    def _reduce_lanes(self, reduce: Reduce, scope: Scope) -> str:
        term = reduce.mask_element(self.add_lane_masks(reduce.mask, reduce.over))
        text = self.emit(term, scope)
        if not reduce.over <= term.axes:
            text = f"tl.broadcast_to({text}, {self.write_shape(term.axes | reduce.over)})"
        for position in sorted({self.lanes[axis].position for axis in reduce.over}):
            text = self.code.assign(scope, "v", REDUCE_CALLS[reduce.kind].format(text, position))
        return text

    def _find_peers(self, reduce: Reduce, scope: Scope) -> list[Reduce]:
        """Return the reduction and the others over its axes that can share its loop."""

        def is_ready(other: Reduce) -> bool:
            inside = (v for v in values.toposort(other.children) if isinstance(v, Reduce))
            return all(v.over != reduce.over or v in scope.states for v in inside)

        alike = [r for r in self.stage.reductions if r.over == reduce.over and r is not reduce]
        waiting = [r for r in alike if r.axes <= scope.axes and r not in scope.states]
        here = [r for r in waiting if scope.find_outermost(r.axes) is scope]
        return [reduce, *filter(is_ready, here)]

    def _reduce_in_loop(self, group: list[Reduce], scope: Scope) -> None:
        over = group[0].over
        require(not any(r.merges for r in group), "whole states are merged only in one block")
        is_row, looped = over == self._row, over - scope.axes
        with self._row_loop(scope) if is_row else self.serial_loop(scope, over) as loop:
            states = {reduce: self._accumulate(reduce, loop, looped) for reduce in group}
            if is_row and scope is self.top:
                self.emit_stores(self._early, loop)
                self._early = []
        # After the loop, an accumulator's lanes are one more axis, with nothing past its end.
        lanes = Axis(self.code.make_name("lanes"), 2).axes if is_row else frozenset()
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
                parts = self.emit_reduce(merging, scope)
            elif reduce.kind == "softmax":  # inf - inf, which only merging would meet
                parts[1] = op('tl.where({0} == float("inf"), float("nan"), {1})', *parts)
            scope.states[reduce] = parts

    def _accumulate(
        self, reduce: Reduce, loop: Scope, looped: frozenset[Axis]
    ) -> list[tuple[str, frozenset[Axis]]]:
        assert loop.parent
        valid = self.add_lane_masks(reduce.mask, looped)
        shapes = [reduce.axes | reduce.over] * len(IDENTITY[reduce.kind])
        if reduce.kind == "moments":  # lanes that see as many elements share one count
            shapes[-1] = valid.axes
        starts = zip(map(self.write_shape, shapes), IDENTITY[reduce.kind], strict=True)
        fills = (f"tl.full({shape}, {start}, tl.float32)" for shape, start in starts)
        names = [self.code.assign(loop.parent, "acc", fill) for fill in fills]
        before = [Variable(name, looped) for name in names]
        after = reductions.accumulate(reduce.kind, before, reduce.arguments)
        pairs = zip(after, before, strict=True)
        updates = [self.emit(op(Operator.WHERE, valid, *pair), loop) for pair in pairs]
        loop.lines += [f"{name} = {update}" for name, update in zip(names, updates, strict=True)]
        return list(zip(names, shapes, strict=True))
