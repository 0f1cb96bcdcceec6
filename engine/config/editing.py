"""Adds a target to a config's text, and leaves its comments, layout and encoding as they are."""

import json
import math
import textwrap
from dataclasses import replace
from typing import Any

import yaml

from kernelopt.engine.config.validation import validate
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring

Entry = dict[str, Any]  # a target's keys and values


def format_entry(entry: Entry, indent: int = 2) -> str:
    """Return the entry's lines in a list of targets."""
    lines = yaml.safe_dump([entry], sort_keys=False, allow_unicode=True, width=math.inf)
    return textwrap.indent(lines, " " * indent)


def add_target(content: bytes, filename: str, entry: Entry) -> bytes:
    """Return the config with this entry among its targets. It is bad input if that cannot be."""
    before = validate(content, filename)
    [added] = validate(f"targets:\n{format_entry(entry)}".encode(), filename).targets
    encoding = yaml.reader.Reader(content).encoding or "utf-8"
    text = content.decode(encoding)
    start, end, new = _plan_insertion(text, entry)
    new = new.replace("\n", "\r\n") if "\r\n" in text else new
    edited = (text[:start] + new + text[end:]).encode(encoding)
    with ignoring("adding a target", BadInput):  # such as to a list that an alias stands for
        after = validate(edited, filename)
        others = tuple(target for target in after.targets if target != added)
        if added in after.targets and replace(after, targets=others) == before:
            return edited
    raise BadInput(
        f"cannot add to {filename} as it is laid out. Put this among its targets:\n"
        f"{format_entry(entry)}"
    )


def _plan_insertion(text: str, entry: Entry) -> tuple[int, int, str]:
    """Return where the new text starts and ends in the old, and the new text."""
    root = yaml.compose(text, yaml.SafeLoader)
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    targets = next((value for key, value in pairs if key.value == "targets"), None)
    inline = json.dumps(entry, ensure_ascii=False)
    if isinstance(targets, yaml.SequenceNode) and targets.flow_style:
        at = targets.end_mark.index - 1
        comma = ", " if targets.value and not text[:at].rstrip().endswith(",") else ""
        return at, at, f"{comma}{inline}"
    if isinstance(targets, yaml.SequenceNode):
        last = _find_last_value(text, targets.end_mark.index)
        return _after_line(text, last, format_entry(entry, targets.start_mark.column))
    if isinstance(root, yaml.MappingNode) and root.flow_style and not targets:
        at = root.start_mark.index + 1
        return at, at, f'"targets": [{inline}]{", " if pairs else ""}'
    if targets and targets.value:  # `null` or `~`
        return targets.start_mark.index, targets.end_mark.index, f"[{inline}]"
    if targets:
        return _after_line(text, targets.end_mark.index, format_entry(entry))
    return _after_line(text, len(text), f"targets:\n{format_entry(entry)}")


def _find_last_value(text: str, limit: int) -> int:
    """Return where the last token before `limit` ends. A block's own end is after its comments."""
    marks = ((token.start_mark, token.end_mark) for token in yaml.scan(text, yaml.SafeLoader))
    spans = ((start.index, end.index) for start, end in marks if start and end)
    return int(max(end for start, end in spans if start < end <= limit))


def _after_line(text: str, index: int, lines: str) -> tuple[int, int, str]:
    """Insert after the line that holds the character before `index`."""
    if at := text.find("\n", max(0, index - 1)) + 1:
        return at, at, lines
    return len(text), len(text), f"\n{lines}" if text else lines
