"""The comparison's part of a report."""

from dataclasses import replace

import pytest

from kernelopt.engine import report
from kernelopt.engine.core.comparison import BaseComparison, Cause, LineTime
from kernelopt.engine.report.comparison import format_change, render_headline

MARKUP = "@team <img src=x> ```\n# [a](b)"
SLOWER = BaseComparison(
    *("slower", MARKUP, 1.2, 1.19, 1.21, 10.0, 12.0),
    causes=(Cause(f"{MARKUP}:1", "copy", MARKUP, MARKUP, 2.0, 1.0),),
    lines=(LineTime("```\n@team:1", "", 10.0, 12.0),),
)


@pytest.mark.parametrize(
    ("ratio", "text"),
    [(1.03, "3.0% slower"), (0.8, "20% faster"), (2.5, "2.5x slower"), (0.25, "4.0x faster")],
)
def test_a_change_is_a_share_of_the_bases_time_or_a_factor(ratio, text):
    assert format_change(ratio) == text


def test_the_headline_has_the_worst_slowdown_and_no_undecided_figure():
    comparisons = {
        "a": replace(SLOWER, verdict="faster", ratio=0.1),
        "b": replace(SLOWER, verdict="undecided", ratio=1.9),
        "c": SLOWER,
        "d": replace(SLOWER, ratio=1.1),
    }

    assert format_change(1.2) in render_headline(comparisons)
    assert render_headline({"b": comparisons["b"]}) == ""


def test_a_repositorys_text_stays_text():
    prose, chart = report.render_comparisons({MARKUP: SLOWER}, 10_000).split("````diff\n")

    assert not any(markup in prose for markup in ("@team", "<img", "```", "[a](b)", "\n#"))
    assert [line[0] for line in chart.splitlines()] == [" ", " ", "-", "`"]


def test_the_slowest_targets_get_the_room():
    many = {f"model{n}": replace(SLOWER, ratio=1 + n / 100) for n in range(1, 200)}

    text = report.render_comparisons(many, 5000)

    assert len(text.encode()) <= 5000 and text.startswith("**model199**")


@pytest.mark.parametrize(("head_bytes", "is_shown"), [(900, False), (3 << 20, True)])
def test_peak_memory_is_shown_once_either_side_has_enough_to_matter(head_bytes, is_shown):
    comparison = replace(SLOWER, base_peak_bytes=800, head_peak_bytes=head_bytes)

    assert ("MiB" in report.render_comparisons({"net": comparison}, 10_000)) == is_shown
