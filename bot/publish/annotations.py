"""Turns the causes of a slowdown into a check run's annotations, which GitHub shows in the diff."""

from collections.abc import Iterator

from kernelopt.bot.github.resources import Annotation
from kernelopt.engine.report import sanitize
from kernelopt.engine.report.comparison import Comparisons, describe_cause, format_change
from kernelopt.engine.report.text import shorten


def list_annotations(comparisons: Comparisons) -> Iterator[Annotation]:
    for name, comparison in comparisons.items():
        if comparison.verdict != "slower":
            continue
        title = shorten(sanitize(f"{format_change(comparison.ratio or 1.0)}: {name}"), 200)
        level = "failure" if comparison.exceeds_limit else "warning"
        for cause in comparison.causes:
            path, _, line = cause.source.rpartition(":")
            if line.isdecimal():  # the worker runs the pull request's code, and may say anything
                message = shorten(sanitize(describe_cause(cause)), 1000)
                yield Annotation(path, int(line), int(line), level, title, message)
