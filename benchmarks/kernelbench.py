"""Turns a sweep of `kernelopt bench` into the manual's table of means, and its plot.

python -m benchmarks.kernelbench benchmarks/results/kernelbench-keep.csv docs/kernelbench-keep.svg
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib import ticker

from kernelopt.engine.kernelbench import table

# Early experiments were written for these, so they are no test of the search.
SEEN_BEFORE = {(1, 38), (1, 42)}
TICKS = (1, 1.25, 1.5, 2, 3, 4, 6, 10)
WIDE_TICKS = (1, 2, 5, 10, 20, 50, 100, 200)


def means_table(rows):
    """Beside each speedup stands its roofline or, when competing, the speedup without algebra."""
    unseen = [row for row in rows if (row.level, row.problem) not in SEEN_BEFORE]
    halves = {(each.level, each.half): each for each in table.compute_means(unseen)}
    if any(row.speedup_without_algebra for row in rows):
        beside, titles = "speedup_without_algebra", ["Without algebra", "Without", "Without"]
    else:
        beside, titles = "limit", ["Roofline", "Its roofline", "Its roofline"]
    yield "| Level | Problems | Improved | Speedup | {} | Odd | {} | Even | {} |".format(*titles)
    yield "|---" * 9 + "|"
    for whole in (each for each in table.compute_means(rows) if each.half == "all"):
        cells = [whole.level, whole.problems, whole.improved]
        for part in (whole, halves.get((whole.level, "odd")), halves.get((whole.level, "even"))):
            cells += [f"{part.speedup:.3f}", f"{getattr(part, beside):.3f}"] if part else ["", ""]
        yield f"| {' | '.join(map(str, cells))} |"


def draw_level(axes, rows):
    numbers = [row.problem for row in rows]
    speedups, rooflines = [row.speedup for row in rows], [row.limit or 1.0 for row in rows]
    axes.bar(numbers, [each - 1 for each in rooflines], bottom=1, color="0.8", label="roofline")
    axes.plot(numbers, speedups, "o", color="C0", markersize=3, label="measured")
    top = max(*speedups, *rooflines, TICKS[1])
    ticks = TICKS if top <= TICKS[-1] else WIDE_TICKS
    axes.set_yscale("log")
    axes.set_yticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.yaxis.set_minor_locator(ticker.NullLocator())
    axes.xaxis.set_major_locator(ticker.MultipleLocator(5))
    axes.set(xlim=(0, max(numbers) + 1), ylim=(min(*speedups, 1) / top**0.05, top**1.08))
    axes.set_title(f"Level {rows[0].level}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)


def plot(rows, path):
    levels = sorted({row.level for row in rows})
    size = (9, 2.3 * len(levels))
    figure, grid = plt.subplots(len(levels), figsize=size, squeeze=False, layout="constrained")
    for level, [axes] in zip(levels, grid, strict=True):
        draw_level(axes, [row for row in rows if row.level == level])
    grid[0, 0].legend(frameon=False, loc="upper left", ncols=2)
    figure.supxlabel("Problem", fontsize=10)
    figure.supylabel("Speedup over default torch.compile", fontsize=10)
    # The same rows must give the same file.
    with plt.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path)
    arguments = parser.parse_args()
    if not (rows := table.read(arguments.results)):
        parser.error(f"{arguments.results} is missing or has no rows")
    print(*means_table(rows), sep="\n")
    plot(rows, arguments.plot)


if __name__ == "__main__":
    main()
