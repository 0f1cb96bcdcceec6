"""Parses one of Inductor's kernels into a stage, by running its statements on symbols.

A loop runs once. Whatever is not understood becomes None, which is an error only if it is stored.
"""

import ast
import logging
from typing import Any

from kernelopt.engine.codegen.ir import Index, Stage, Store, Unsupported, require
from kernelopt.engine.codegen.ir.operators import Operator
from kernelopt.engine.codegen.ir.values import TRUE, BoundsCheck, IndexExpr, op
from kernelopt.engine.codegen.parse_triton.reductions import ReductionReader
from kernelopt.engine.core.plan import LaunchPlan, Step

log = logging.getLogger(__name__)


def parse_kernel(source: str, step: Step, label: str) -> Stage:
    """Return the stage that the step launches, or raise `Unsupported`.

    Pointers keep the step's names for them. `label` sets its axes apart from other stages'.
    """
    functions = {f.name: f for f in ast.parse(source).body if isinstance(f, ast.FunctionDef)}
    reader = _KernelReader(functions, step, label)
    try:
        reader.run(functions[step.kernel].body)
    except (LookupError, TypeError, ValueError) as error:
        raise Unsupported(f"a call lacks Inductor's usual arguments: {error!r}") from error
    stage, unused = Stage(tuple(reader.stores.values())), reader.unused_checks
    require(unused <= set(stage.nodes), "an assertion guards nothing that is stored")
    if not unused:
        return stage
    return stage.rewrite(
        lambda old, new: BoundsCheck(new, reader.checks[old], TRUE) if old in unused else new
    )


def can_parse(plan: LaunchPlan) -> bool:
    try:
        return all(parse_kernel(plan.source, step, "").stores for step in plan.steps)
    except Unsupported as reason:
        log.debug("cannot parse %s: %s", [step.kernel for step in plan.steps], reason)
        return False


class _KernelReader(ReductionReader):
    """This reader runs a kernel's statements, and collects its stores and assertions."""

    def run(self, block: list[ast.stmt]) -> None:
        for statement in block:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    self._assign(name, self.read(value))
                case ast.Assign(targets=[ast.Tuple(elts=names)], value=value):
                    results = self.read(value) or [None] * len(names)
                    for target, result in zip(names, results, strict=False):
                        self._assign(ast.unparse(target), result)
                case ast.For(target=ast.Name(id="r0_offset"), body=body):
                    with self._in_loop(body):
                        self.run(body)
                case ast.Expr(value=ast.Call() as call) if ast.unparse(call.func) == "tl.store":
                    self._run_store(*call.args)
                case ast.Expr(value=ast.Call(func=ast.Attribute(attr="device_assert")) as call):
                    self._run_assert(call.args[0])
                case ast.AnnAssign() | ast.Pass():  # block sizes
                    continue
                case _ if ast.unparse(statement) != "tl.debug_barrier()":
                    raise Unsupported(f"cannot parse `{ast.unparse(statement)}`")

    def _assign(self, name: str, value: Any) -> None:
        if isinstance(value, Index) and name.startswith("tmp"):
            value = IndexExpr(value, self._index_type)
        self._names[name] = self._given.get(name, value)

    def _run_store(self, address: ast.expr, stored: ast.expr, mask: ast.expr) -> None:
        (pointer, index, offsets), value = self._read_address(address), self.read_value(stored)
        if offsets or value is None or self._read_mask(mask) is not TRUE:
            raise Unsupported(f"cannot parse the store to {ast.unparse(address)}")
        earlier = self.stores.get(pointer)
        is_alone = value.axes <= index.axes and (not earlier or earlier.index == index)
        require(is_alone, "several stores go to one buffer")
        self.stores[pointer] = Store(pointer, index, value)

    def _run_assert(self, condition: ast.expr) -> None:
        """Record Inductor's `(0 <= tmp1) & (tmp1 < size)`, which `| ~mask` may follow."""
        match condition:
            case ast.BinOp(op=ast.BitOr(), left=bounds, right=ast.UnaryOp(operand=mask)):
                condition = bounds if self.read(mask) is TRUE else condition
        names = (n for n in ast.walk(condition) if isinstance(n, ast.Name) and n.id != "tl")
        index = self.read_value(min(names, key=lambda name: (name.lineno, name.col_offset)))
        if not index or not (holds := self.read_value(condition)):
            raise Unsupported(f"cannot parse the assertion `{ast.unparse(condition)}`")
        self.checks[index] = op(Operator.AND, self.checks.get(index, TRUE), holds)
        self.unused_checks.add(index)
