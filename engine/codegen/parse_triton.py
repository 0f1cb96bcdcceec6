"""Reads one of Inductor's kernels as a stage, by running its statements on symbols.

A loop runs once. Whatever is not understood becomes None, which is an error only if it is stored.
"""

import ast
import copy
import re
from dataclasses import dataclass
from typing import Any

from kernelopt.engine.codegen.ir import values
from kernelopt.engine.codegen.ir.index import Axis, Index
from kernelopt.engine.codegen.ir.values import (
    TO_FLOAT,
    TRUE,
    Checked,
    Gather,
    Load,
    Op,
    Part,
    Position,
    Reduce,
    Reduction,
    Scan,
    Stage,
    Store,
    Unsupported,
    Value,
    op,
)
from kernelopt.engine.core.plan import LaunchPlan, Step

ELEMENTWISE = re.compile(
    r"(libdevice|tl_math)\.\w+|triton_helpers\.(div_floor_integer|remainder_integer|div_rn)"
    r"|tl\.(where|abs|sigmoid|sqrt|sqrt_rn|div_rn|rsqrt|exp|exp2|log|log2|fma|maximum|minimum)"
)
# The hardware has one instruction for these. Only the sign of a zero can differ.
TEMPLATES = {"triton_helpers.maximum": values.MAXIMUM, "triton_helpers.minimum": values.MINIMUM}
# From torch 2.14 on, Inductor writes those helpers out.
HELPERS = {"tl.maximum": "triton_helpers.maximum", "tl.minimum": "triton_helpers.minimum"}
FINISHERS: dict[str, Reduction] = {
    "tl.sum": "sum",
    "triton_helpers.max2": "max",
    "triton_helpers.max2_strict": "max",
    "triton_helpers.fmax2": "fmax",
    "triton_helpers.min2": "min",
    "triton_helpers.min2_strict": "min",
    "triton_helpers.welford": "moments",
    "triton_helpers.online_softmax_reduce": "softmax",
    "triton_helpers.max_with_index": "argmax",
    "triton_helpers.min_with_index": "argmin",
    "triton_helpers.max_with_first_index": "argmax",
    "triton_helpers.min_with_first_index": "argmin",
}
# Each with the positions of the arguments that it adds to the state.
ACCUMULATORS: dict[str, tuple[Reduction, slice]] = {
    "triton_helpers.welford_reduce": ("moments", slice(0, 1)),
    "triton_helpers.welford_combine": ("moments", slice(3, 6)),
    "triton_helpers.online_softmax_combine": ("softmax", slice(2, 3)),
    "triton_helpers.online_softmax_combine_with_sum": ("softmax", slice(2, 4)),
    "triton_helpers.maximum_with_index": ("argmax", slice(2, 4)),
    "triton_helpers.minimum_with_index": ("argmin", slice(2, 4)),
}
SOFTMAX_OF_A_BLOCK = "triton_helpers.online_softmax_reduce_scalar_combine"
NAMESPACES = ("float", "tl", "libdevice", "tl_math", "triton_helpers")
EXACT_FLOAT = 2**24


@dataclass(frozen=True)
class _Running:
    """An fp32 accumulator, with what the loop has added to it."""

    kind: Reduction | None = None
    arguments: tuple[Value, ...] = ()


@dataclass(frozen=True)
class _Block:
    """A reduction over the block that one turn of the loop holds, and not over the whole row."""

    kind: Reduction
    arguments: tuple[Value, ...]


@dataclass(frozen=True)
class _PerRow:
    """One number of an accumulator that takes a reduced block each turn, from torch 2.16 on.

    It has no lanes left to combine, so it is the row's result once the loop ends.
    """

    total: _Running
    slot: int


def lift(source: str, step: Step, label: str) -> Stage:
    """Pointers keep the step's names for them. `label` sets its axes apart from other stages'."""
    functions = {f.name: f for f in ast.parse(source).body if isinstance(f, ast.FunctionDef)}
    reader = _Reader(functions, step, label)
    try:
        reader.run(functions[step.kernel].body)
    except (LookupError, TypeError, ValueError) as error:
        raise Unsupported(
            "a call does not have the arguments that Inductor usually gives"
        ) from error
    stage, unkept = Stage(tuple(reader.stores.values())), reader.unkept
    if not unkept <= set(stage.values):
        raise Unsupported("an assertion guards nothing that is stored")
    if not unkept:
        return stage
    return stage.changed(
        lambda old, new: Checked(new, reader.checks[old], TRUE) if old in unkept else new
    )


def can_lift(plan: LaunchPlan) -> bool:
    try:
        return all(lift(plan.source, step, "").stores for step in plan.steps)
    except Unsupported:
        return False


class _Reader:
    def __init__(self, functions: dict[str, ast.FunctionDef], step: Step, label: str) -> None:
        if re.search(r"[{}]", ast.unparse(functions[step.kernel])):
            raise Unsupported("braces would be taken for an operation's arguments")
        self._functions = functions
        self._pointers = {a.name: a.value for a in step.arguments if a.is_pointer}
        self._has_doubles = any(a.type == "*fp64" for a in step.arguments)
        sizes = {a.name: a.value for a in step.arguments if not a.is_pointer}
        sizes |= {name: str(size) for name, size in step.constants.items() if "numel" in name}
        if not all(re.fullmatch(r"([xyz]|r0_)numel", n) and s.isdigit() for n, s in sizes.items()):
            raise Unsupported("its sizes are dynamic")
        if "0" in sizes.values():
            raise Unsupported("it is empty")
        prefixes = {name.removesuffix("numel"): int(size) for name, size in sizes.items()}
        axes = {prefix: Axis(f"{label}{prefix[0]}", size) for prefix, size in prefixes.items()}
        self._given: dict[str, Any] = {f"{prefix}mask": TRUE for prefix in axes}
        self._given |= {f"{prefix}index": axis.index for prefix, axis in axes.items()}
        self._names = dict(self._given)
        self._row = axes.get("r0_", Axis("", 1))
        # Reductions get an axis of their own, so that substituting the stores' leaves them alone.
        self._reduced = Axis(f"{label}k", self._row.extent)
        self._index_type = "tl.int64" if self._is_wide(functions[step.kernel]) else "tl.int32"
        self._is_in_loop = False
        self._known: dict[ast.expr, Any] = {}  # nested expressions are asked for many times over
        self.checks: dict[Value, Value] = {}  # what is asserted of each indirect index
        self.unkept: set[Value] = set()  # those indices, until a load takes the assertion over
        self.stores: dict[str, Store] = {}

    @staticmethod
    def _is_wide(function: ast.FunctionDef) -> bool:
        return bool(re.search(r"program_id\(\d\)+\.to\(tl\.int64", ast.unparse(function)))

    def run(self, block: list[ast.stmt]) -> None:
        for statement in block:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self._assign(name, self._read(value))
                case ast.Assign(targets=[ast.Tuple(elts=names)], value=value):
                    results = self._read(value) or [None] * len(names)
                    for target, result in zip(names, results, strict=False):
                        self._assign(ast.unparse(target), result)
                case ast.For(target=ast.Name(id="r0_offset"), body=body):
                    self._loop(body)
                case ast.Expr(value=ast.Call() as call) if ast.unparse(call.func) == "tl.store":
                    self._store(*call.args)
                case ast.Expr(value=ast.Call(func=ast.Attribute(attr="device_assert")) as call):
                    self._assert(call.args[0])
                case ast.AnnAssign() | ast.Pass():  # block sizes
                    continue
                case _ if ast.unparse(statement) != "tl.debug_barrier()":
                    raise Unsupported(ast.unparse(statement))

    def _assign(self, name: str, value: Any) -> None:
        if isinstance(value, Index) and name.startswith("tmp"):
            value = Position(value, self._index_type)
        self._names[name] = self._given.get(name, value)

    def _loop(self, body: list[ast.stmt]) -> None:
        self._start_accumulators(body)
        self._is_in_loop = True
        self.run(body)
        self._is_in_loop = False
        for name, found in self._names.items():
            if isinstance(found, _PerRow) and found.total.kind:
                state = self._finish(found.total.kind, found.total)
                self._names[name] = state[found.slot] if isinstance(state, list) else state

    def _start_accumulators(self, body: list[ast.stmt]) -> None:
        for node in (node for statement in body for node in ast.walk(statement)):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                initial = self._names.get(node.id)
                if isinstance(initial, Value) and node.id not in self._given:
                    is_float = isinstance(initial, Op) and initial.template.endswith("float32)")
                    self._names[node.id] = _Running() if is_float else None

    def _store(self, address: ast.expr, stored: ast.expr, mask: ast.expr) -> None:
        (pointer, index, offsets), value = self._address(address), self._value(stored)
        if offsets or value is None or self._mask(mask) is not TRUE:
            raise Unsupported(f"the store to {ast.unparse(address)}")
        earlier = self.stores.get(pointer)
        if not value.axes <= index.axes or (earlier and earlier.index != index):
            raise Unsupported("several stores go to one buffer")
        self.stores[pointer] = Store(pointer, index, value)

    def _assert(self, condition: ast.expr) -> None:
        """Inductor writes `(0 <= tmp1) & (tmp1 < size)`, and `| ~mask` after it if there is one."""
        match condition:
            case ast.BinOp(op=ast.BitOr(), left=bounds, right=ast.UnaryOp(operand=mask)):
                condition = bounds if self._read(mask) is TRUE else condition
        names = (n for n in ast.walk(condition) if isinstance(n, ast.Name) and n.id != "tl")
        index = self._value(min(names, key=lambda name: (name.lineno, name.col_offset)))
        if not index or not (holds := self._value(condition)):
            raise Unsupported(ast.unparse(condition))
        self.checks[index] = op(values.AND, self.checks.get(index, TRUE), holds)
        self.unkept.add(index)

    def _address(self, node: ast.expr) -> tuple[str, Index, list[Value | None]]:
        """The pointer, the terms that make an index, and the others."""
        base, *terms = _summands(node)
        if ast.unparse(base) not in self._pointers:
            raise Unsupported(ast.unparse(node))
        indices = {term: _as_index(self._read(term)) for term in terms}
        others = [self._value(term) for term in terms if not indices[term]]
        index = sum(filter(None, indices.values()), Index())
        return self._pointers[ast.unparse(base)], index, others

    def _mask(self, node: ast.expr) -> Value | None:
        return TRUE if ast.unparse(node) == "None" else self._value(node)

    def _is_true(self, node: ast.expr) -> bool:
        return ast.unparse(node) == "True" or self._read(node) is TRUE

    def _value(self, node: ast.expr) -> Value | None:
        found = self._read(node)
        found = Position(found, self._index_type) if isinstance(found, Index) else found
        return found if isinstance(found, Value) else None

    def _read(self, node: ast.expr) -> Any:
        if node not in self._known:
            self._known[node] = self._meaning(node)
        return self._known[node]

    def _meaning(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(id=name):
                return self._names.get(name)
            case ast.Subscript(value=value, slice=index) if "None" in ast.unparse(index):
                return self._read(value)
            case ast.Call():
                return self._call(node, ast.unparse(node.func))
        if _is_literal(node):
            text = ast.unparse(node)
            return Index((), int(text)) if re.fullmatch(r"-?\d+", text) else Op(text, ())
        if extreme := _extreme(node):
            is_least, (one, other) = extreme[0], map(self._read, extreme[1:])
            if isinstance(one, Index) and isinstance(other, Index):
                return one - (one - other).excess if is_least else one + (other - one).excess
        if isinstance(node, ast.BinOp):
            left, right = self._read(node.left), self._read(node.right)
            if result := _arithmetic(node.op, left, right):
                return result
            if left == _Running() and isinstance(node.op, ast.Add):
                return self._accumulate("sum", [node.right])
        if isinstance(node, ast.Compare) and (condition := self._compare(node)):
            return condition
        is_operator = isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare))
        return self._elementwise(node) if is_operator else None

    def _compare(self, node: ast.Compare) -> Value | None:
        left, right = _as_index(self._read(node.left)), _as_index(self._read(node.comparators[0]))
        if left is None or right is None:
            return None
        margin = {
            ast.GtE: left - right,
            ast.Gt: left - right - 1,
            ast.LtE: right - left,
            ast.Lt: right - left - 1,
        }.get(type(node.ops[0]))
        return values.not_negative(margin) if margin else None

    def _call(self, node: ast.Call, callee: str) -> Any:
        arguments = node.args
        if callee in HELPERS and ast.unparse(arguments[-1]) == "tl.PropagateNan.ALL":
            callee, arguments = HELPERS[callee], arguments[:2]
        if callee in ("tl.full", "tl.zeros"):
            return self._constant(node, callee)
        if callee == "tl.broadcast_to":
            return self._read(arguments[0])
        if callee == "tl.load":
            return self._load(node)
        if callee == "tl.where" and self._read(arguments[0]) is TRUE:
            return self._read(arguments[1])
        if callee == "tl.where" and ast.unparse(arguments[0]) == "roffset > 0":
            return self._read(arguments[2])  # a scan's first block stands for the whole row
        if callee == "tl.associative_scan":
            return self._scan(arguments[0], ast.unparse(arguments[2]))
        if callee in ACCUMULATORS and _Running() in map(self._read, arguments):
            kind, added = ACCUMULATORS[callee]
            total = self._accumulate(kind, arguments[added])
            if isinstance(total, _PerRow):
                return _slots(total.total)
            return [total] * len(values.IDENTITY[kind])
        if callee == SOFTMAX_OF_A_BLOCK and self._read(arguments[0]) == _Running():
            element = self._value(arguments[2]) if self._is_true(arguments[3]) else None
            return element and _slots(_Running("softmax", (element,)))
        if callee in FINISHERS:
            return self._reduction(FINISHERS[callee], arguments)
        if callee in TEMPLATES and self._read(arguments[0]) == _Running():
            return self._accumulate("max" if "max" in callee else "min", arguments[1:])
        if callee in TEMPLATES:
            left, right = map(self._value, arguments)
            return left and right and op(TEMPLATES[callee], left, right)
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("to", "broadcast_to"):
            return self._method(node, node.func)
        if _is_literal(node):
            return Op(ast.unparse(node), ())
        return self._elementwise(node) if ELEMENTWISE.fullmatch(callee) else None

    def _constant(self, node: ast.Call, callee: str) -> Value | None:
        fill = "0" if callee == "tl.zeros" else ast.unparse(node.args[1])
        dtype = ast.unparse(node.args[-1])
        if dtype in ("tl.int32", "tl.int64") and re.fullmatch(r"-?\d+", fill):
            return Position(Index((), int(fill)), dtype)
        if len(node.args) < 2 or (callee == "tl.full" and not _is_literal(node.args[1])):
            return None
        if dtype.endswith(".dtype"):
            like = self._names.get(dtype.removesuffix(".dtype"))
            return (
                op(f"tl.full([], {fill}, {{0}}.dtype)", like) if isinstance(like, Value) else None
            )
        return Op(f"tl.full([], {fill}, {dtype})", ())

    def _method(self, node: ast.Call, method: ast.Attribute) -> Any:
        target, dtype = self._read(method.value), ast.unparse(node.args[0])
        if method.attr == "broadcast_to":
            return target
        if isinstance(target, Index) and dtype in (self._index_type, "tl.int64"):
            return Position(target, dtype)
        if isinstance(target, Position) and dtype == "tl.int64":
            return Position(target.index, dtype)
        if isinstance(target, _Block) and dtype == "tl.float32":
            return target
        if isinstance(target, _Running) and target.kind and dtype == "tl.float32":
            return self._finish(target.kind, target)
        if isinstance(target, Value) and ast.unparse(node).endswith(".to(tl.float32)"):
            return values.cast(TO_FLOAT, target)
        return self._elementwise(node)

    def _elementwise(self, node: ast.expr) -> Value | None:
        node, arguments = copy.copy(node), list[Value | None]()

        def hole(child: ast.expr) -> ast.expr:
            if _is_literal(child):
                return child
            arguments.append(self._value(child))
            return ast.Name(f"{{{len(arguments) - 1}}}")

        match node:
            case ast.BinOp():
                node.left, node.right = hole(node.left), hole(node.right)
            case ast.UnaryOp():
                node.operand = hole(node.operand)
            case ast.Compare():
                node.left, node.comparators = hole(node.left), [*map(hole, node.comparators)]
            case ast.Call(func=ast.Attribute() as callee):
                node.func = ast.Attribute(hole(callee.value), callee.attr)
                node.args = [*map(hole, node.args)]
                node.keywords = [ast.keyword(k.arg, hole(k.value)) for k in node.keywords]
        known = [argument for argument in arguments if argument]
        return op(ast.unparse(node), *known) if known == arguments else None

    def _load(self, node: ast.Call) -> Value | None:
        pointer, index, offsets = self._address(node.args[0])
        mask = self._mask(node.args[1]) if len(node.args) > 1 else TRUE
        if mask is None or None in offsets:
            return None
        if stored := self.stores.get(pointer):
            return stored.value if (stored.index, TRUE, []) == (index, mask, offsets) else None
        given = (ast.unparse(k.value) for k in node.keywords if k.arg == "other")
        other = "0.0" if mask is TRUE else next(given, "0.0")
        if not offsets:
            return Load(pointer, index, mask, other)
        offset = values.folded(values.COMBINE["sum"], [*filter(None, offsets)])
        checked = [value for value in values.ordered([offset]) if value in self.checks]
        self.unkept.difference_update(checked)
        in_bounds = values.folded(values.AND, [TRUE, *(self.checks[each] for each in checked)])
        return Gather(pointer, index, mask, other, offset, in_bounds)

    def _accumulate(self, kind: Reduction, nodes: list[ast.expr]) -> _Running | _PerRow | None:
        if isinstance(block := self._read(nodes[0]), _Block):
            return _PerRow(_Running(kind, block.arguments), 0) if block.kind == kind else None
        added = tuple(filter(None, map(self._value, nodes)))
        return _Running(kind, added) if len(added) == len(nodes) else None

    def _reduction(self, kind: Reduction, nodes: list[ast.expr]) -> Any:
        state = self._read(nodes[0])
        if self._is_in_loop:
            return self._reduce_block(kind, nodes)
        if isinstance(state, Value) and kind in values.COMBINE:
            return _Running(kind, (state,))  # a whole row: it is fp32 if a cast to that follows
        if isinstance(state, Value) and kind in values.ONE_ELEMENT and not self._has_doubles:
            state = self._accumulate(kind, nodes[: len(values.IDENTITY[kind])])  # a row of states
        return self._finish(kind, state)

    def _reduce_block(self, kind: Reduction, nodes: list[ast.expr]) -> Any:
        """The call's last argument is the axis."""
        arguments = tuple(filter(None, map(self._value, nodes[:-1])))
        if len(arguments) != len(values.IDENTITY[kind]) or kind in values.ONE_ELEMENT:
            return None
        return _Block(kind, arguments) if kind in values.COMBINE else [_Block(kind, arguments)] * 2

    def _finish(self, kind: Reduction, state: object) -> Any:
        if not isinstance(state, _Running) or state.kind != kind or self._row.extent == 1:
            return None
        arguments = tuple(map(self._along_reduced, state.arguments))
        if kind in ("argmax", "argmin"):
            return self._finish_with_index(kind, *arguments)
        reduce = Reduce(kind, self._reduced.axes, TRUE, arguments)
        parts = [Part(reduce, slot) for slot in range(len(values.IDENTITY[kind]))]
        if kind == "fmax" and self._row.extent.bit_count() > 1:
            # Inductor pads the row with -inf up to a power of two, which shows if all else is NaN.
            return op(values.FMAX, parts[0], values.number('float("-inf")'))
        return parts if len(parts) > 1 else parts[0]

    def _finish_with_index(self, kind: Reduction, value: Value, at: Value) -> list[Value] | None:
        if (
            not isinstance(at, Position)
            or not 0 <= at.index.lowest <= at.index.highest <= EXACT_FLOAT
        ):
            return None
        reduce = Reduce(kind, self._reduced.axes, TRUE, (value, op(TO_FLOAT, at)))
        return [Part(reduce, 0), op(f"{{0}}.to({at.dtype})", Part(reduce, 1))]

    def _along_reduced(self, value: Value) -> Value:
        return values.at(value, {self._row: self._reduced.index})

    def _scan(self, scanned: ast.expr, helper: str) -> list[Value] | None:
        body = "; ".join(map(ast.unparse, self._functions[helper].body))
        found = re.fullmatch(r"tmp0 = arg0_0 ([+*]) arg1_0; return tmp0", body)
        value = self._value(scanned.elts[0]) if isinstance(scanned, ast.Tuple) else None
        if not found or not isinstance(value, Op) or value.template != TO_FLOAT:
            return None
        operator: Any = found[1]
        return [Scan(operator, self._reduced, self._along_reduced(value), self._row.index)]


def _slots(total: _Running) -> list[_PerRow]:
    return [_PerRow(total, slot) for slot in range(2)]


def _summands(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.BinOp(left=left, op=ast.Add(), right=right) if not _extreme(node):
            return [*_summands(left), *_summands(right)]
    return [node]


def _extreme(node: ast.expr) -> tuple[bool, ast.expr, ast.expr] | None:
    """Inductor writes min(a, b) as `a * (a <= b) + b * (b < a)`. Gives whether it is a minimum."""
    match node:
        case ast.BinOp(ast.BinOp(a, ast.Mult(), ast.Compare(_, [order], [b])), ast.Add()):
            is_least, one, other = isinstance(order, ast.LtE), ast.unparse(a), ast.unparse(b)
            sign = "<" if is_least else ">"
            text = f"({one}) * (({one}) {sign}= ({other})) + ({other}) * (({other}) {sign} ({one}))"
            if ast.dump(node) == ast.dump(ast.parse(text, mode="eval").body):
                return is_least, a, b
    return None


def _as_index(found: object) -> Index | None:
    index = found.index if isinstance(found, Position) else found
    return index if isinstance(index, Index) else None


def _is_literal(node: ast.expr) -> bool:
    return not any(
        (isinstance(part, ast.Name) and part.id not in NAMESPACES)
        or (isinstance(part, ast.Call) and ast.unparse(part.func) != "float")
        for part in ast.walk(node)
    )


def _arithmetic(operator: ast.operator, left: object, right: object) -> Index | None:
    if not (isinstance(left, Index) and isinstance(right, Index)):
        return None
    # Triton rounds a negative quotient towards zero, and an Index does not.
    divides = not right.terms and right.constant > 0 and left.lowest >= 0
    match operator:
        case ast.Add():
            return left + right
        case ast.Sub():
            return left - right
        case ast.Mult() if not (left.terms and right.terms):
            return left * right.constant if left.terms else right * left.constant
        case ast.FloorDiv() if divides:
            return left // right.constant
        case ast.Mod() if divides:
            return left % right.constant
    return None
