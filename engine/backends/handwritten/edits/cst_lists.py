"""Adds an argument or a parameter, laid out like those before it, or removes one."""

from collections.abc import Sequence
from typing import TypeVar

import libcst as cst
import libcst.matchers as m

Item = TypeVar("Item", cst.Arg, cst.Param)


def append_item(items: Sequence[Item], new: Item) -> list[Item]:
    if not items:
        return [new]
    *earlier, last = items
    between, after = _after_comma(earlier[-1]) if earlier else None, _after_comma(last)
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


def remove_item(items: Sequence[Item], item: Item) -> list[Item]:
    """Undo `append_item`. A comment after the item before it stays."""
    if len(items) == 1 or item is not items[-1]:
        return [each for each in items if each is not item]
    *earlier, last, _ = items
    field = "whitespace_after_arg" if isinstance(item, cst.Arg) else "whitespace_after_param"
    comma, own = item.comma, _after_comma(last)
    if isinstance(comma, cst.Comma) and isinstance(own, cst.ParenthesizedWhitespace):
        closing = comma.whitespace_after
        if isinstance(closing, cst.ParenthesizedWhitespace):
            closing = own.with_changes(last_line=closing.last_line, indent=closing.indent)
        comma = comma.with_changes(whitespace_after=closing)
    return [*earlier, last.with_changes(comma=comma, **{field: getattr(item, field)})]


def _after_comma(item: Item) -> cst.BaseParenthesizableWhitespace | None:
    return item.comma.whitespace_after if isinstance(item.comma, cst.Comma) else None


class DropArgument(cst.CSTTransformer):
    def __init__(self, pattern: m.Arg) -> None:
        self._pattern = pattern

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        for argument in updated_node.args:
            if m.matches(argument, self._pattern):
                return updated_node.with_changes(args=remove_item(updated_node.args, argument))
        return updated_node
