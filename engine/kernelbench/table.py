"""This module reads and writes the CSV file of results, and computes its means."""

import csv
import io
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.kernelbench.precision import AS_WRITTEN
from kernelopt.engine.store.rundir import write_atomically


@dataclass(frozen=True)
class Row:
    level: int
    problem: int
    name: str
    outcome: str
    speedup: float = 1.0
    baseline_ms: float | None = None
    optimized_ms: float | None = None
    limit: float | None = None  # the roofline speedup: all Triton kernels fused and memory-bound
    tuner_speedup: float | None = None  # of Inductor's own tuner over the baseline
    over_tuner: float | None = None  # ours over that tuner, side by side
    compile_s: float | None = None
    engine_s: float = 0.0
    gpu: str = ""
    torch: str = ""
    commit: str = ""
    detail: str = ""
    speedup_without_algebra: float | None = None  # only when competing
    precision: str = AS_WRITTEN  # of both arms


COLUMNS = [field.name for field in fields(Row)]


def read(path: Path) -> list[Row]:
    if not path.exists():
        return []
    try:
        header, *lines = csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig"), newline=""))
        if "commit" not in header or header != COLUMNS[: len(header)]:
            raise ValueError("it has other columns")
        return [Row(*map(_parse_cell, header, line)) for line in lines if line]
    except (ValueError, TypeError, csv.Error) as error:
        raise BadInput(f"{path} is not a file of kernelopt bench ({error})") from None


def _parse_cell(column: str, text: str) -> Any:
    kind = Row.__annotations__[column]
    return kind(text) if kind in (int, str) else float(text) if text else None


def write(path: Path, rows: Iterable[Row]) -> None:
    text = io.StringIO()
    lines = sorted(map(astuple, rows), key=lambda line: line[:2])
    rounded = ([f"{x:.5g}" if isinstance(x, float) else x for x in line] for line in lines)
    csv.writer(text, lineterminator="\n").writerows([COLUMNS, *rounded])
    write_atomically(path, text.getvalue().encode())


@dataclass(frozen=True)
class Means:
    """These are the geometric means of some problems. One that did not improve counts as 1."""

    level: int
    half: str
    problems: int
    improved: int
    failed: int
    speedup: float
    limit: float
    over_tuner: float | None
    speedup_without_algebra: float


def compute_means(rows: Sequence[Row]) -> list[Means]:
    """Return each level's means, also for its odd (development) and even (held-out) problems."""
    found = []
    for level in sorted({row.level for row in rows}):
        for half, remainders in (("all", (0, 1)), ("odd", (1,)), ("even", (0,))):
            if some := [r for r in rows if r.level == level and r.problem % 2 in remainders]:
                outcomes = [row.outcome for row in some]
                counts = (len(some), outcomes.count("improved"), outcomes.count("failed"))
                speedup = statistics.geometric_mean(row.speedup for row in some)
                limit = statistics.geometric_mean(row.limit or 1.0 for row in some)
                ratios = [row.over_tuner for row in some if row.over_tuner]
                over = statistics.geometric_mean(ratios) if len(ratios) == len(some) else None
                plain = (row.speedup_without_algebra or row.speedup for row in some)
                without = statistics.geometric_mean(plain)
                found.append(Means(level, half, *counts, speedup, limit, over, without))
    return found
