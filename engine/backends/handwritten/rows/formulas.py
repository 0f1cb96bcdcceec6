"""Writes a guard's facts as formulas of the row count, from what they were at several counts.

A formula is only a claim that the guard checks. Where a launch departs from it, no edit applies.
"""

import ast
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction

from kernelopt.engine.backends.handwritten.edits.domains import (
    ROWS,
    evaluate,
    is_flat,
    parse_fact,
    read_tensor,
)
from kernelopt.engine.core import syntax

Facts = Mapping[str, str]

_TOKEN = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[\w.]+)""")
_BLOCKS = tuple(1 << power for power in range(15))


def fit(seen: Mapping[int, Facts]) -> dict[str, str] | None:
    """Return facts that give each of those seen at its row count, or None if there are none."""
    first, found = next(iter(seen.values())), {}
    if any(facts.keys() != first.keys() for facts in seen.values()):
        return None
    for key in first:
        texts = [facts[key] for facts in seen.values()]
        if not (text := _fit_text([*seen], texts) or _fit_text([*seen], [*map(_flatten, texts)])):
            return None
        found[key] = text
    return found


def _flatten(text: str) -> str:
    """Describe a contiguous tensor by its size alone, so that batch and sequence may both vary."""
    if {*map(type, read_tensor(text))} != {ast.Constant}:
        return text
    dtype, *shape = evaluate(text, 0)
    return f"[{dtype}, {math.prod(shape)}]"


def _fit_text(counts: Sequence[int], texts: Sequence[str]) -> str | None:
    split, parts = [_TOKEN.split(text) for text in texts], []
    if len({*map(len, split)}) > 1:
        return None
    for tokens in zip(*split, strict=True):
        if len({*tokens}) == 1:
            parts.append(tokens[0])
        elif all(map(str.isdigit, tokens)) and (formula := _fit_size(counts, [*map(int, tokens)])):
            parts.append(formula)
        else:
            return None
    return "".join(parts)


def _fit_size(counts: Sequence[int], sizes: Sequence[int]) -> str | None:
    """Fit a multiple of the row count, or of the number of blocks that cover such a multiple."""
    for ratio, factor in _list_ratios(counts, sizes) if all(sizes) else ():
        if all(factor * math.ceil(n * ratio) == v for n, v in zip(counts, sizes, strict=True)):
            return scale(scale(ROWS, ratio), Fraction(factor))
    return None


def _list_ratios(counts: Sequence[int], sizes: Sequence[int]) -> Iterator[tuple[Fraction, int]]:
    """Yield what the sizes may be for each row, with a factor after rounding. Simple ones lead."""
    most = min(map(Fraction, sizes, counts))
    bounds = {1: most, math.gcd(*sizes): most / math.gcd(*sizes)}
    yield most // 1 + Fraction(0), 1
    for factor, bound in bounds.items():
        yield from ((Fraction(1, block), factor) for block in (*_BLOCKS, math.ceil(1 / bound)))
    for factor, bound in bounds.items():
        yield from ((Fraction(bound * block // 1, block), factor) for block in _BLOCKS)


def scale(formula: str, ratio: Fraction) -> str:
    """Return the formula times a ratio, rounded up."""
    text = f"({formula}) * {ratio.numerator}" if ratio.numerator != 1 else formula
    if ratio.denominator != 1:
        text = f"({text} + {ratio.denominator - 1}) // {ratio.denominator}"
    return ast.unparse(parse_fact(text)) if ROWS in text else str(*evaluate(text, 0))


def rename(text: str, variable: str) -> str:
    return _TOKEN.sub(lambda token: variable if token[0] == ROWS else token[0], text)


def find_count(facts: Facts) -> str | None:
    """Return an expression that reads the row count from one of a Triton launch's tensors."""
    found = []
    for tensor, text in facts.items():
        for axis, size in enumerate(read_tensor(text)):
            if linear := re.fullmatch(rf"{ROWS}(?: \* (\d+))?", ast.unparse(size)):
                read = f"{syntax.SIZE}({tensor}{'' if is_flat(text) else f', {axis}'})"
                found.append(f"{read} // {linear[1]}" if linear[1] else read)
    return min(found, key=lambda read: " // " in read, default=None)
