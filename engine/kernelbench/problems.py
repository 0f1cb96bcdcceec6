"""This module finds the problems in a KernelBench checkout."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelopt.engine.core.errors import BadInput

LEVELS = (1, 2, 3)


@dataclass(frozen=True, order=True)
class Problem:
    level: int
    number: int
    file: Path

    def __str__(self) -> str:
        return f"{self.level}/{self.number}"


def find(checkout: Path, subset: Sequence[str]) -> list[Problem]:
    """Return the problems that `subset` names as LEVEL[/NUMBER,…], or else levels 1 to 3."""
    top = checkout / "KernelBench" if (checkout / "KernelBench").is_dir() else checkout
    every = sorted(
        Problem(int(named[1]), int(named[2]), file.resolve())
        for file in top.glob("level*/*.py")
        if (named := re.fullmatch(r"level(\d+)/(\d+)_.*", file.relative_to(top).as_posix()))
    )
    if not every:
        raise BadInput(f"{checkout} is not a KernelBench checkout: it has no level1/1_NAME.py")
    if not subset:
        return [problem for problem in every if problem.level in LEVELS]
    return sorted({problem for word in subset for problem in _select(word, every)})


def _select(word: str, every: Sequence[Problem]) -> list[Problem]:
    if not (parts := re.fullmatch(r"(\d+)(?:/(\d+(?:,\d+)*))?", word)):
        raise BadInput(
            f"{word} names no problems: give LEVEL or LEVEL/NUMBER, such as 2 or 1/39,43"
        )
    level = {problem.number: problem for problem in every if problem.level == int(parts[1])}
    numbers = [int(number) for number in parts[2].split(",")] if parts[2] else [*level] or [1]
    if missing := [number for number in numbers if number not in level]:
        raise BadInput(f"the checkout has no problem {parts[1]}/{missing[0]}")
    return [level[number] for number in numbers]
