"""Splits an elementwise kernel's rows into tiles.

With one program for each row, a wide row takes so many registers that few programs fit on an
SM, and a row that is no power of two wastes the rest of its block.
"""

import ast
from collections.abc import Iterator

import libcst as cst
import libcst.matchers as m

from kernelopt.engine.backends.handwritten.edits.switches import TILES, TILES_WARNING
from kernelopt.engine.backends.handwritten.triton import dataflow
from kernelopt.engine.backends.handwritten.triton.blocks import program_axis
from kernelopt.engine.backends.handwritten.triton.dataflow import MEMORY, Body
from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.core import syntax
from kernelopt.engine.core.recording import Edit

NAME = "tile"
TILES_AND_WARPS = ((512, 2), (1024, 4), (2048, 4), (2048, 8), (4096, 4), (4096, 8))
ELEMENTWISE = {
    *("abs", "cast", "ceil", "clamp", "cos", "div_rn", "erf", "exp"),
    *("exp2", "expm1", "fdiv", "float", "floor", "fma", "log", "log1p"),
    *("log2", "maximum", "minimum", "pow", "rsqrt", "sigmoid", "sin", "sqrt"),
    *("sqrt_rn", "tanh", "to", "where"),
}


def applies(kernel: Kernel) -> bool:
    return _find_row(kernel) is not None


def propose(kernel: Kernel) -> Iterator[Edit]:
    row = _find_row(kernel)
    assert row
    block, length = row
    for size, warps in TILES_AND_WARPS:
        if (tiles := -(length // -size)) > 1:
            settings = {block: size, "num_warps": warps, TILES.name: tiles}
            grid = (kernel.grid[0] * tiles, *kernel.grid[1:])
            what = f"each row split into {tiles} tiles of {size}, with {warps} warps"
            yield Edit("rewrites", what, settings, grid, NAME)


def _find_row(kernel: Kernel) -> tuple[str, int] | None:
    """Return the block's name and the row's length, if each lane has its own masked column."""
    if not kernel.can_gain_a_switch or kernel.tree is None or kernel.site.grid_reads is not None:
        return None
    body = Body(kernel.tree)
    match body.calls("arange"):
        case [ast.Call(args=[_, ast.Name(block)]) as arange] if dataflow.spans(arange, block):
            size = kernel.value(block)
        case _:
            return None
    allowed = {*MEMORY, "arange", "program_id"}
    if (
        not size
        or len(body.reads(block)) > 1
        or ast.unparse(arange.func) != "tl.arange"
        or {TILES.name, *kernel.site.derived} & {block, *syntax.find_names(kernel.tree)}
        or any(isinstance(node, (ast.For, ast.While, ast.Subscript)) for node in body.nodes)
        or any(program_axis(call) is None for call in body.calls("program_id"))
        or not all(_is_elementwise(kernel.module, call, allowed) for call in body.calls())
    ):
        return None
    bounds = {_find_bound(body, kernel.pointers, arange, at) for at in body.calls(*MEMORY)} - {""}
    bound = bounds.pop() if len(bounds) == 1 else None
    length = kernel.value(bound) if bound and not body.assigned[bound] else None
    return (block, length) if length and length <= size else None


def _find_bound(body: Body, pointers: set[str], arange: ast.Call, access: ast.Call) -> str | None:
    """Return the mask's bound, or "" if every tile may repeat the access, or None if unsafe."""
    is_load = syntax.callee_name(access) == "load"
    address, mask = dataflow.find_argument(access, 0, "pointer"), dataflow.find_mask(access)
    if address is None:
        return None
    others = [term for term in body.terms(address) if term is not arange]
    if any(arange in body.sources(term) for term in others):
        return None
    if arange not in body.sources(address):  # one tile could overwrite it before another reads it
        written = {n for s in body.calls("store") for a in s.args[:1] for n in body.bases(a)}
        read = body.bases(address) & pointers
        return "" if is_load and read and not read & written else None
    match mask and body.definition(mask):
        case ast.Compare(left=left, ops=[ast.Lt()], comparators=[ast.Name(id=bound)]):
            return bound if body.definition(left) is arange else None
    return None


def _is_elementwise(module: ast.Module, call: ast.Call, allowed: set[str], depth: int = 0) -> bool:
    helper = syntax.find_function(module, call.func.id) if isinstance(call.func, ast.Name) else None
    if helper is None:
        return syntax.callee_name(call) in ELEMENTWISE | allowed
    calls = Body(helper).calls()
    return depth < 8 and all(_is_elementwise(module, c, set(), depth + 1) for c in calls)


class Transformer(cst.CSTTransformer):
    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.BaseExpression:
        text = cst.Module([]).code_for_node(updated_node)
        if m.matches(updated_node.func, m.Attribute(attr=m.Name("arange"))):
            block = cst.Module([]).code_for_node(updated_node.args[1].value)
            return cst.parse_expression(f"(tl.program_id(0) % TILES * {block} + {text})")
        first_axis = m.Call(
            m.Attribute(attr=m.Name("program_id")) | m.Name("program_id"), [m.Arg(m.Integer("0"))]
        )
        if m.matches(updated_node, first_axis):
            return cst.parse_expression(f"({text} // TILES)")
        return updated_node

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.SimpleStatementLine:
        if not m.findall(original_node, m.Name("arange")):
            return updated_node
        warning = cst.EmptyLine(comment=cst.Comment(TILES_WARNING))
        return updated_node.with_changes(leading_lines=[*updated_node.leading_lines, warning])

    def leave_Assign(self, original_node: cst.Assign, updated_node: cst.Assign) -> cst.Assign:
        if isinstance(original_node.value, cst.Call) and not original_node.value.lpar:
            return updated_node.with_deep_changes(updated_node.value, lpar=(), rpar=())
        return updated_node
