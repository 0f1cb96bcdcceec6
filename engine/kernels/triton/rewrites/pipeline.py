"""Has a loop load its next iterations' data while it computes this one's.

Triton does that by itself only for loads that feed a `tl.dot`.
"""

import ast
from collections.abc import Iterator

import libcst as cst
import libcst.matchers as m

from kernelopt.engine.kernels import syntax
from kernelopt.engine.kernels.cases import Edit
from kernelopt.engine.kernels.triton.dataflow import MEMORY, Body
from kernelopt.engine.kernels.triton.kernel import Kernel

STAGES = (2, 3, 4)
ORDERED = ("atomic", "barrier", "dot", "inline_asm")


class Pipeline:
    name = "pipeline"
    switch = "LOOP_STAGES"
    off: int | None = None

    def applies(self, kernel: Kernel) -> bool:
        if not kernel.can_gain_a_switch or kernel.tree is None:
            return False
        body = Body(kernel.tree)
        loops = [node for node in body.nodes if isinstance(node, ast.For)]
        return (
            bool(loops)
            and self.switch not in syntax.names(kernel.tree)
            and "tl" in syntax.names(kernel.tree)
            and not any(word in syntax.callee(call) for call in body.calls() for word in ORDERED)
            and not any(
                isinstance(call.func, ast.Name) and _touches_memory(kernel, call)
                for call in body.calls()
            )
            and all(_is_independent(body, loop) for loop in loops)
        )

    def edits(self, kernel: Kernel) -> Iterator[Edit]:
        for warps in (
            w for w in (kernel.warps // 2, kernel.warps, kernel.warps * 2) if 0 < w <= 32
        ):
            for stages in STAGES:
                what = f"loops pipelined in {stages} stages, with {warps} warps"
                settings = {"num_warps": warps, self.switch: stages}
                yield Edit("rewrites", what, settings, rewrite=self.name)

    def transformer(self) -> cst.CSTTransformer:
        return _Transformer()


def _touches_memory(kernel: Kernel, call: ast.Call) -> bool:
    """A helper can only if it is given a pointer, or a value that came from one."""
    assert kernel.tree
    body = Body(kernel.tree)
    pointers = {argument.name for argument in kernel.step.arguments if argument.is_pointer}
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    terms = (term for argument in given for term in body.terms(argument))
    return any(isinstance(term, ast.Name) and term.id in pointers for term in terms)


def _is_independent(body: Body, loop: ast.For) -> bool:
    """No iteration may read what an earlier one wrote, as far as the text shows."""
    is_range = isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func) in (
        "range",
        "tl.range",
    )
    inside = [node for statement in loop.body for node in ast.walk(statement)]
    if not is_range or getattr(loop.iter, "keywords", None):
        return False
    addresses: dict[str, list[ast.expr]] = {kind: [] for kind in MEMORY}
    for call in (call for call in body.calls(*MEMORY) if call in inside):
        if not call.args:
            return False
        addresses[syntax.callee(call)].append(call.args[0])
    for store in addresses["store"]:
        base, *offsets = map(ast.dump, body.terms(store))
        for load in addresses["load"]:
            other_base, *other_offsets = map(ast.dump, body.terms(load))
            moves = loop.iter in body.sources(store)
            if base == other_base and (offsets != other_offsets or not moves):
                return False
    return bool(addresses["load"]) and not any(isinstance(node, ast.For) for node in inside)


class _Transformer(cst.CSTTransformer):
    def leave_For(self, original_node: cst.For, updated_node: cst.For) -> cst.For:
        call = cst.ensure_type(updated_node.iter, cst.Call)
        tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
        stages = cst.Arg(cst.Name(Pipeline.switch), cst.Name("num_stages"), tight)
        function = cst.parse_expression("tl.range") if m.matches(call.func, m.Name()) else call.func
        return updated_node.with_changes(
            iter=call.with_changes(func=function, args=[*call.args, stages])
        )
