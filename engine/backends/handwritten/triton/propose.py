"""Proposes launch settings and rewrites for a Triton kernel."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelopt.engine.backends.handwritten.triton import blocks, earlier
from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.backends.handwritten.triton.rewrites import REWRITES
from kernelopt.engine.backends.handwritten.triton.site import TritonSite, TritonTuner
from kernelopt.engine.core.recording import Edit
from kernelopt.engine.search import warm_start
from kernelopt.engine.search.local_search import hill_climb
from kernelopt.engine.search.tuner import Proposer

WARPS = (1, 2, 4, 8, 16, 32)
STAGES = (2, 3, 4, 5)
BLOCK_FACTORS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 2, 4)
MIN_BLOCK, MAX_BLOCK = 16, 1 << 16
# A thread that holds more elements than this spills, and its kernel compiles for a long time.
MAX_PER_THREAD = 128
USUAL_PER_THREAD = (8, 32)
MAX_CONFIGS = 16
CLIMB_ROUNDS = 3


def launch_settings(tuner: TritonTuner) -> Iterator[Sequence[Edit]]:
    kernel = tuner.site.kernel
    tried: list[dict[str, Any]] = []
    for block in blocks.find_free(kernel):
        sizes = (int(block.size * factor) for factor in BLOCK_FACTORS)
        for size in (size for size in sizes if MIN_BLOCK <= size <= MAX_BLOCK):
            warps = [min(32, max(1, size // 32 // each)) for each in USUAL_PER_THREAD]
            tried += [{block.name: size, "num_warps": count} for count in warps]
    tried += [{"num_warps": count} for count in WARPS]
    tried += [{"num_stages": count} for count in STAGES if _has_dot(kernel)]
    tried += kernel.site.configs[:MAX_CONFIGS]
    yield [edit for settings in tried if (edit := _make_edit(kernel, settings))]


def rewrites(tuner: TritonTuner) -> Iterator[Sequence[Edit]]:
    kernel = tuner.site.kernel
    safe = [rewrite for rewrite in REWRITES.values() if rewrite.applies(kernel)]
    yield [edit for rewrite in safe for edit in rewrite.propose(kernel)]


def other_sizes(tuner: TritonTuner) -> Iterator[Sequence[Edit]]:
    """Propose what won for the same kernel at other sizes. A body or a grid fits only its own."""
    yield [edit for _, edit in warm_start.load(tuner) if not (edit.body or edit.grid)]


def climb(tuner: TritonTuner) -> Iterator[Sequence[Edit]]:
    """Change one setting of the best edit at a time, for as long as that helps."""
    kernel = tuner.site.kernel

    def find_best() -> tuple[Edit, float] | None:
        return next(((it, ms) for it, ms in tuner.ranking() if not (it.rewrite or it.body)), None)

    for best in hill_climb(find_best, CLIMB_ROUNDS if tuner.has_gpu else 0):
        current = {"num_warps": kernel.warps, **kernel.step.constants, **best.settings}
        names = ["num_warps", *(block.name for block in blocks.find_free(kernel))]
        steps = [{name: int(current[name] * by)} for name in names for by in (0.5, 2)]
        steps += [{"num_stages": count} for count in STAGES if _has_dot(kernel)]
        edits = (_make_edit(kernel, {**best.settings, **step}) for step in steps)
        yield [edit for edit in edits if edit]


PROPOSERS: Sequence[Proposer[TritonSite, Edit]] = (
    earlier.propose,
    warm_start.same_site,
    other_sizes,
    launch_settings,
    rewrites,
    climb,
)


def _has_dot(kernel: Kernel) -> bool:
    """Tell whether `num_stages` may matter. A kernel in another file might have a dot."""
    return kernel.tree is None or "dot(" in ast.unparse(kernel.tree)


def _make_edit(kernel: Kernel, settings: Mapping[str, Any]) -> Edit | None:
    """Return the edit, or None if it changes nothing or is not worth compiling."""
    before = {"num_warps": kernel.warps, **kernel.step.constants, **kernel.step.options}
    changed = {name: value for name, value in settings.items() if before.get(name) != value}
    after: dict[str, Any] = before | changed
    if not changed or after["num_warps"] not in WARPS or changed.keys() & {*kernel.site.derived}:
        return None
    widest = max((after[name] for name in _list_blocks(kernel)), default=0)
    if widest > MAX_PER_THREAD * 32 * after["num_warps"]:
        return None
    words = (f"{name} {value} (was {before.get(name, 'unset')})" for name, value in changed.items())
    edit, grid = Edit("settings", ", ".join(sorted(words)), changed), kernel.grid
    for block in (block for block in blocks.find_free(kernel) if block.name in changed):
        size = changed[block.name]
        if not MIN_BLOCK <= size <= MAX_BLOCK or not (fitted := block.grid(grid, size)):
            return None
        grid = fitted
    return edit if grid == kernel.grid else replace(edit, grid=grid)


def _list_blocks(kernel: Kernel) -> list[str]:
    """Return the constants that are the length of an `arange`."""
    text = ast.unparse(kernel.tree) if kernel.tree else ""
    return [n for n in kernel.step.constants if kernel.value(n) and f"arange(0, {n})" in text]
