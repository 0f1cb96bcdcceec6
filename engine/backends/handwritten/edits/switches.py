"""A switch is the `tl.constexpr` parameter that a rewrite adds to a user's kernel to enable itself.

Users' files keep their switches, so each must stay removable even after its rewrite is retired.
"""

from typing import NamedTuple

import libcst as cst
import libcst.matchers as m

from kernelopt.engine.backends.handwritten.edits.cst_lists import DropArgument

TILES_WARNING = "# With TILES > 1 a program has only part of its row, so it cannot reduce over it."


class Switch(NamedTuple):
    name: str
    off: int | None
    undo: cst.CSTTransformer  # restores the kernel's body, also after a formatter has run


class _UndoTiles(cst.CSTTransformer):
    def leave_BinaryOperation(
        self, original_node: cst.BinaryOperation, updated_node: cst.BinaryOperation
    ) -> cst.BaseExpression:
        tiles = m.Name(TILES.name)
        if m.matches(updated_node, m.BinaryOperation(m.Call(), m.FloorDivide(), tiles)):
            return updated_node.left
        start = m.BinaryOperation(m.BinaryOperation(m.Call(), m.Modulo(), tiles), m.Multiply())
        is_columns = m.matches(updated_node, m.BinaryOperation(start, m.Add(), m.Call()))
        return updated_node.right if is_columns else updated_node

    def leave_EmptyLine(
        self, original_node: cst.EmptyLine, updated_node: cst.EmptyLine
    ) -> cst.EmptyLine | cst.RemovalSentinel:
        is_ours = updated_node.comment and updated_node.comment.value == TILES_WARNING
        return cst.RemoveFromParent() if is_ours else updated_node


TILES = Switch("TILES", 1, _UndoTiles())
# A loop stays a `tl.range`, which means the same as `range`.
_NUM_STAGES = m.Arg(m.Name("LOOP_STAGES"), m.Name("num_stages"))
LOOP_STAGES = Switch("LOOP_STAGES", None, DropArgument(_NUM_STAGES))
SWITCHES = (TILES, LOOP_STAGES)
