"""Finds the block sizes that are free to tune. One that must cover a whole row is not."""

import ast
from dataclasses import dataclass

from kernelopt.engine.backends.handwritten.triton.dataflow import MEMORY, Body, find_mask, spans
from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.core import syntax
from kernelopt.engine.core.recording import Edit
from kernelopt.engine.gates.verdicts import Refusal

RANGES = ("range", "static_range")
_LOOP = -1  # in place of a grid axis


@dataclass(frozen=True)
class Block:
    name: str
    size: int
    axis: int | None  # of the grid that has to follow it, unless that follows by itself

    def grid(self, before: tuple[int, ...], size: int) -> tuple[int, ...] | None:
        """Return the grid that covers exactly the same indices at this size, if there is one."""
        if self.axis is None:
            return before
        grid = [*before, 1, 1][: max(len(before), self.axis + 1)]
        grid[self.axis], rest = divmod(grid[self.axis] * self.size, size)
        return None if rest else tuple(grid)


def find_free(kernel: Kernel) -> list[Block]:
    """Return the blocks whose every `arange` is advanced by a loop or the grid, block by block."""
    if kernel.tree is None:
        return []
    body, found = Body(kernel.tree), []
    for name in kernel.step.constants:
        size, aranges = kernel.value(name), body.aranges(name)
        if not size or not aranges or name in kernel.site.derived or body.assigned[name]:
            continue
        if not all(spans(arange, name) for arange in aranges) or _is_passed_on(body, name):
            continue
        if _trusts_a_loaded_length(body, aranges):
            continue
        movers = {_find_mover(body, name, *use) for arange in aranges for use in body.uses(arange)}
        axes, reads = movers - {_LOOP}, kernel.site.grid_reads
        if None in movers or len(axes) > 1 or (axes and reads is not None and name not in reads):
            continue
        found.append(Block(name, size, axes.pop() if axes and reads is None else None))
    return found


def check(kernel: Kernel, edit: Edit) -> None:
    """Raise `Refusal` unless each constant that the edit changes is free, and the grid follows."""
    constants = kernel.step.constants
    changed = {n: v for n, v in edit.settings.items() if n in constants and v != constants[n]}
    if edit.grid is None and any(changed.items() <= c.items() for c in kernel.site.configs):
        return  # its author lists it among the autotuner's configs
    if kernel.tree:  # some kernels declare `num_warps` as a parameter, and never read it
        read = syntax.find_names(ast.Module(kernel.tree.body, []))
        changed = {name: value for name, value in changed.items() if name in read}
    blocks = {block.name: block for block in find_free(kernel)}
    grid: tuple[int, ...] | None = kernel.grid
    for name, size in changed.items():
        if name not in blocks or type(size) is not int or size < 1:
            raise Refusal("block", f"{name} is not free: it may have to cover a whole row")
        grid = grid and blocks[name].grid(grid, size)
    if grid != (edit.grid or kernel.grid):
        raise Refusal("block", "its grid does not cover the same elements as before")


def _is_passed_on(body: Body, block: str) -> bool:
    """Tell whether the block size is passed to a helper, which may use it in any way."""
    calls = (body.parent[read] for read in body.reads(block))
    known = (*RANGES, "arange", "cdiv", "multiple_of", "max_contiguous", "min", "max")
    return any(
        isinstance(call, ast.keyword)
        or (isinstance(call, ast.Call) and syntax.callee_name(call) not in known)
        for call in calls
    )


def _trusts_a_loaded_length(body: Body, aranges: list[ast.Call]) -> bool:
    """Tell whether unmasked accesses rely on a loaded length being a multiple of the block."""
    bounds = [node.iter for node in body.nodes if isinstance(node, ast.For)]
    bounds += [node.test for node in body.nodes if isinstance(node, (ast.If, ast.While))]
    unmasked = (access for access in body.calls(*MEMORY) if find_mask(access) is None)
    return any(map(body.depends_on_data, bounds)) and any(
        body.sources(address) & {*aranges} for access in unmasked for address in access.args[:1]
    )


def _find_mover(body: Body, block: str, use: ast.AST, arange: ast.AST) -> int | None:
    """Return what advances this use of an `arange`: a loop, a grid axis, or None."""
    if not isinstance(use, ast.BinOp) or not isinstance(use.op, ast.Add):
        return None
    for term in body.terms(use.left if use.right is arange else use.right):
        match term:
            case ast.Call(args=[_, _, ast.Name(id=step)]) if step == block:
                if syntax.callee_name(term) in RANGES:
                    return _LOOP
            case ast.BinOp(op=ast.Mult(), left=left, right=right):
                for factor, other in ((left, right), (right, left)):
                    if ast.unparse(other) == block:
                        return _find_counter(body, block, body.definition(factor))
    return None


def _find_counter(body: Body, block: str, node: ast.expr) -> int | None:
    """Return the loop or the grid axis that makes `node` count whole blocks, or None."""
    if not isinstance(node, ast.Call):
        return None
    if syntax.callee_name(node) in RANGES:
        counts = any(isinstance(n, ast.Name) and n.id == block for n in body.sources(node))
        return _LOOP if counts else None
    if (axis := program_axis(node)) is None:
        return None
    # A program's number may also pick a slot for a partial result, whose count is then fixed.
    ids = [call for call in body.calls("program_id") if program_axis(call) == axis]
    uses = [use for call in ids for use, _ in body.uses(call)]
    products = [use for use in uses if isinstance(use, ast.BinOp) and isinstance(use.op, ast.Mult)]
    scaled = [p for p in products if block in (ast.unparse(p.left), ast.unparse(p.right))]
    return axis if scaled == uses and not body.calls("num_programs") else None


def program_axis(call: ast.Call) -> int | None:
    given = [*call.args, *(keyword.value for keyword in call.keywords)]
    match syntax.callee_name(call), given:
        case "program_id", [ast.Constant(value=int(axis))]:
            return axis
    return None
