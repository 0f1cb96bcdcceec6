"""Software-pipelines a loop, so that it loads the next iterations' data while it computes.

Triton does that by itself only for loads that feed a `tl.dot`.
"""

import ast
from collections import Counter
from collections.abc import Iterator

import libcst as cst
import libcst.matchers as m

from kernelopt.engine.backends.handwritten.edits.switches import LOOP_STAGES
from kernelopt.engine.backends.handwritten.triton.dataflow import MEMORY, Body
from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.core import syntax
from kernelopt.engine.core.recording import Edit

NAME = "pipeline"
STAGES = (2, 3, 4)
RANGES = ("range", "tl.range")
ORDERED = ("atomic", "barrier", "dot", "inline_asm")


def applies(kernel: Kernel) -> bool:
    if not kernel.can_gain_a_switch or kernel.tree is None:
        return False
    body = Body(kernel.tree)
    loops = [node for node in body.nodes if isinstance(node, ast.For)]
    callees = map(syntax.callee_name, body.calls())
    return (
        bool(loops)
        and LOOP_STAGES.name not in syntax.find_names(kernel.tree)
        and "tl" in syntax.find_names(kernel.tree)
        and not any(word in name for name in callees for word in ORDERED)
        and not any(_hides_an_access(body, kernel.pointers, call) for call in body.calls())
        and all(_is_independent(body, kernel.pointers, loop) for loop in loops)
    )


def propose(kernel: Kernel) -> Iterator[Edit]:
    nearby = (kernel.warps // 2, kernel.warps, kernel.warps * 2)
    for warps in (count for count in nearby if 0 < count <= 32):
        for stages in STAGES:
            what = f"loops pipelined in {stages} stages, with {warps} warps"
            settings = {"num_warps": warps, LOOP_STAGES.name: stages}
            yield Edit("rewrites", what, settings, rewrite=NAME)


def _hides_an_access(body: Body, pointers: set[str], call: ast.Call) -> bool:
    """Tell whether a pointer reaches anything but a load or store, or its origin is unclear."""
    if syntax.callee_name(call) in MEMORY:
        return not (call.args and body.bases(call.args[0]) & pointers)
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(body.bases(argument) & pointers for argument in given)


def _is_independent(body: Body, pointers: set[str], loop: ast.For) -> bool:
    """Tell whether the text proves that no iteration reads what an earlier one wrote."""
    inside = [node for statement in loop.body for node in ast.walk(statement)]
    match loop.iter:
        case ast.Call(func=function, keywords=[]) if ast.unparse(function) in RANGES:
            loads, stores = ([c.args[0] for c in body.calls(op) if c in inside] for op in MEMORY)
        case _:
            return False
    if not loads or any(isinstance(node, ast.For) for node in inside):
        return False
    for store in stores:
        # An index that is loaded may come twice, and any two arguments may be one tensor.
        if any(load in inside for load in body.sources(store) & {*body.calls("load")}):
            return False
        shared = body.bases(store) & pointers
        if not all(_is_in_place(body, loop, at, store) for at in loads if body.bases(at) & shared):
            return False
    return True


def _is_in_place(body: Body, loop: ast.For, load: ast.expr, store: ast.expr) -> bool:
    """Tell whether the load and the store have one address, which differs in each iteration."""
    loaded, stored = (sorted(map(ast.dump, body.terms(address))) for address in (load, store))
    sources = body.sources(store)
    targets = (node for node in ast.walk(loop) if isinstance(node, ast.Name))
    writes = Counter(node.id for node in targets if isinstance(node.ctx, ast.Store))
    stepped = {ast.unparse(n.target) for n in ast.walk(loop) if isinstance(n, ast.AugAssign)}
    names = {node.id for node in sources if isinstance(node, ast.Name)}
    moves_midway = any(writes[name] > 1 or name in stepped for name in names)
    return loaded == stored and loop.iter in sources and not moves_midway


class Transformer(cst.CSTTransformer):
    def leave_For(self, original_node: cst.For, updated_node: cst.For) -> cst.For:
        call = cst.ensure_type(updated_node.iter, cst.Call)
        tight = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
        stages = cst.Arg(cst.Name(LOOP_STAGES.name), cst.Name("num_stages"), tight)
        function = cst.parse_expression("tl.range") if m.matches(call.func, m.Name()) else call.func
        return updated_node.with_deep_changes(call, func=function, args=[*call.args, stages])
