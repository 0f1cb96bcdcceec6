"""Adds an argument or a parameter, laid out like those before it, or takes one away."""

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


def removed(items: Sequence[Item], item: Item) -> list[Item]:
    """Undo `appended`. A comment after the item before it stays."""
    if len(items) == 1 or item is not items[-1]:
        return [each for each in items if each is not item]
    *earlier, last, _ = items
    field = "whitespace_after_arg" if isinstance(item, cst.Arg) else "whitespace_after_param"
    comma, own = item.comma, getattr(last.comma, "whitespace_after", None)
    if isinstance(comma, cst.Comma) and isinstance(own, cst.ParenthesizedWhitespace):
        closing = comma.whitespace_after
        if isinstance(closing, cst.ParenthesizedWhitespace):
            closing = own.with_changes(last_line=closing.last_line, indent=closing.indent)
        comma = comma.with_changes(whitespace_after=closing)
    return [*earlier, last.with_changes(comma=comma, **{field: getattr(item, field)})]
