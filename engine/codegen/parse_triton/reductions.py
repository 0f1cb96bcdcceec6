"""Recognizes the idioms in which Inductor writes reductions and scans."""

import ast
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernelopt.engine.codegen.ir import Axis, operators, values
from kernelopt.engine.codegen.ir.operators import COMBINE, FP32, IDENTITY, Operator, Reduction
from kernelopt.engine.codegen.ir.values import TRUE, IndexExpr, Reduce, Value, op
from kernelopt.engine.codegen.parse_triton.expressions import MIN_MAX, ExpressionReader
from kernelopt.engine.core.plan import Step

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
MAX_INDEX = 2**24  # that a float holds exactly


@dataclass(frozen=True)
class _Running:
    """This stands for an fp32 accumulator, with what the loop has added to it."""

    kind: Reduction | None = None
    arguments: tuple[Value, ...] = ()


@dataclass(frozen=True)
class _Block:
    """This stands for a reduction over one iteration's block, and not over the whole row."""

    kind: Reduction
    arguments: tuple[Value, ...]


@dataclass(frozen=True)
class _PerRow:
    """This is one number of an accumulator that adds a reduced block, from torch 2.16 on.

    It has no lanes left to combine, so it is the row's result once the loop ends.
    """

    total: _Running
    slot: int


class ReductionReader(ExpressionReader):
    """This reader follows accumulators through the loop, whose body it evaluates once."""

    def __init__(self, functions: dict[str, ast.FunctionDef], step: Step, label: str) -> None:
        super().__init__(functions[step.kernel], step, label)
        self._functions = functions
        self._has_doubles = any(a.type == "*fp64" for a in step.arguments)
        # Reductions get an axis of their own, so that substituting the stores' leaves them alone.
        self._reduced = Axis(f"{label}k", self._row.extent)
        self._to_reduced = {self._row: self._reduced.index}
        self._is_in_loop = False

    @contextlib.contextmanager
    def _in_loop(self, body: list[ast.stmt]) -> Iterator[None]:
        self._start_accumulators(body)
        self._is_in_loop = True
        yield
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
                    is_float = isinstance(initial, values.Op) and initial.dtype == FP32
                    self._names[node.id] = _Running() if is_float else None

    def _evaluate(self, node: ast.expr) -> Any:
        found = super()._evaluate(node)
        match node:
            case ast.BinOp(left, ast.Add(), right) if not found and self.read(left) == _Running():
                return self._accumulate("sum", [right])
        return found

    def _read_method(self, node: ast.Call, method: ast.Attribute) -> Any:
        target, is_to_fp32 = self.read(method.value), ast.unparse(node.args[0]) == FP32
        if isinstance(target, _Block) and is_to_fp32:
            return target
        if isinstance(target, _Running) and target.kind and is_to_fp32:
            return self._finish(target.kind, target)
        return super()._read_method(node, method)

    def _read_call(self, node: ast.Call, callee: str, arguments: list[ast.expr]) -> Any:
        if callee == "tl.associative_scan":
            return self._read_scan(arguments[0], ast.unparse(arguments[2]))
        if callee in ACCUMULATORS and _Running() in map(self.read, arguments):
            kind, added = ACCUMULATORS[callee]
            total = self._accumulate(kind, arguments[added])
            if isinstance(total, _PerRow):
                return [_PerRow(total.total, slot) for slot in (0, 1)]
            return [total] * len(IDENTITY[kind])
        if callee == SOFTMAX_OF_A_BLOCK and self.read(arguments[0]) == _Running():
            is_unmasked = ast.unparse(arguments[3]) == "True" or self.read(arguments[3]) is TRUE
            element = self.read_value(arguments[2]) if is_unmasked else None
            return element and [_PerRow(_Running("softmax", (element,)), slot) for slot in (0, 1)]
        if callee in FINISHERS:
            return self._read_reduction(FINISHERS[callee], arguments)
        if callee in MIN_MAX and self.read(arguments[0]) == _Running():
            return self._accumulate("max" if "max" in callee else "min", arguments[1:])
        return super()._read_call(node, callee, arguments)

    def _accumulate(self, kind: Reduction, nodes: list[ast.expr]) -> _Running | _PerRow | None:
        if isinstance(block := self.read(nodes[0]), _Block):
            return _PerRow(_Running(kind, block.arguments), 0) if block.kind == kind else None
        added = tuple(filter(None, map(self.read_value, nodes)))
        return _Running(kind, added) if len(added) == len(nodes) else None

    def _read_reduction(self, kind: Reduction, nodes: list[ast.expr]) -> Any:
        state = self.read(nodes[0])
        if self._is_in_loop:
            return self._reduce_block(kind, nodes)
        if isinstance(state, Value) and kind in COMBINE:
            return _Running(kind, (state,))  # a whole row: it is fp32 if a cast to that follows
        if isinstance(state, Value) and kind in operators.ONE_ELEMENT and not self._has_doubles:
            state = self._accumulate(kind, nodes[: len(IDENTITY[kind])])  # a row of states
        return self._finish(kind, state)

    def _reduce_block(self, kind: Reduction, nodes: list[ast.expr]) -> Any:
        arguments = tuple(filter(None, map(self.read_value, nodes[:-1])))  # the last is the axis
        if len(arguments) != len(IDENTITY[kind]) or kind in operators.ONE_ELEMENT:
            return None
        return _Block(kind, arguments) if kind in COMBINE else [_Block(kind, arguments)] * 2

    def _finish(self, kind: Reduction, state: object) -> Any:
        if not isinstance(state, _Running) or state.kind != kind or self._row.extent == 1:
            return None
        arguments = tuple(values.evaluate_at(each, self._to_reduced) for each in state.arguments)
        if kind in ("argmax", "argmin"):
            return self._finish_with_index(kind, *arguments)
        parts = [*Reduce(kind, self._reduced.axes, TRUE, arguments).parts]
        if kind == "fmax" and self._row.extent.bit_count() > 1:
            # Inductor pads the row with -inf up to a power of two, which shows if all else is NaN.
            return op(Operator.FMAX, parts[0], values.number('float("-inf")'))
        return parts if len(parts) > 1 else parts[0]

    def _finish_with_index(self, kind: Reduction, value: Value, at: Value) -> list[Value] | None:
        if not isinstance(at, IndexExpr) or at.index.lowest < 0 or at.index.highest > MAX_INDEX:
            return None
        best, place = Reduce(kind, self._reduced.axes, TRUE, (value, values.to_fp32(at))).parts
        return [best, op(Operator.CAST, place, dtype=at.dtype)]

    def _read_scan(self, scanned: ast.expr, helper: str) -> list[Value] | None:
        body = "; ".join(map(ast.unparse, self._functions[helper].body))
        found = re.fullmatch(r"tmp0 = arg0_0 ([+*]) arg1_0; return tmp0", body)
        value = self.read_value(scanned.elts[0]) if isinstance(scanned, ast.Tuple) else None
        if not found or not value or not values.is_cast(value, FP32):
            return None
        operator: Any = found[1]
        value = values.evaluate_at(value, self._to_reduced)
        return [values.Scan(operator, self._reduced, value, self._row.index)]
