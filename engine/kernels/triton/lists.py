"""Adds an argument or a parameter, laid out like those before it."""

from collections.abc import Sequence
from typing import TypeVar

import libcst as cst

Item = TypeVar("Item", cst.Arg, cst.Param)


def appended(items: Sequence[Item], new: Item) -> list[Item]:
    if not items:
        return [new]
    *earlier, last = items
    between = (
        earlier[-1].comma.whitespace_after
        if earlier and isinstance(earlier[-1].comma, cst.Comma)
        else None
    )
    after = last.comma.whitespace_after if isinstance(last.comma, cst.Comma) else None
    if isinstance(after, cst.ParenthesizedWhitespace):  # a trailing comma, then the closing bracket
        if not isinstance(between, cst.ParenthesizedWhitespace):
            spaced = last.with_changes(comma=cst.Comma(whitespace_after=cst.SimpleWhitespace(" ")))
            return [*earlier, spaced, new.with_changes(comma=last.comma)]
        closing = after.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
        next_line = after.with_changes(last_line=between.last_line, indent=between.indent)
        last = last.with_changes(comma=cst.Comma(whitespace_after=next_line))
        return [*earlier, last, new.with_changes(comma=cst.Comma(whitespace_after=closing))]
    field = "whitespace_after_arg" if isinstance(last, cst.Arg) else "whitespace_after_param"
    new = new.with_changes(**{field: getattr(last, field)})
    bare = {"comma": cst.MaybeSentinel.DEFAULT, field: cst.SimpleWhitespace("")}
    return [*earlier, last.with_changes(**bare), new]
