"""Proposes launch settings and rewrites for a Triton kernel."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelopt.engine.backends.handwritten.study import KernelStudy
from kernelopt.engine.backends.handwritten.triton import blocks
from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.backends.handwritten.triton.rewrites import REWRITES
from kernelopt.engine.core.recording import Edit

WARPS = (1, 2, 4, 8, 16, 32)
STAGES = (2, 3, 4, 5)
BLOCK_FACTORS = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 2, 4)
SMALLEST_BLOCK, LARGEST_BLOCK = 16, 1 << 16
# A thread that holds more elements than this spills, and its kernel compiles for a long time.
MOST_PER_THREAD = 128
USUAL_PER_THREAD = (8, 32)
MOST_CONFIGS = 16
MOST_STEPS = 3
WITHOUT_GPU = 2  # edits of each proposer: nothing can be ranked, and each is slow to interpret


def launch_settings(study: KernelStudy) -> Iterator[Sequence[Edit]]:
    kernel = Kernel.of(study.source, study.case)
    tried: list[dict[str, Any]] = []
    for block in blocks.find_free(kernel):
        sizes = (int(block.size * factor) for factor in BLOCK_FACTORS)
        for size in (size for size in sizes if SMALLEST_BLOCK <= size <= LARGEST_BLOCK):
            warps = [min(32, max(1, size // 32 // each)) for each in USUAL_PER_THREAD]
            tried += [{block.name: size, "num_warps": count} for count in warps]
    tried += [{"num_warps": count} for count in WARPS]
    tried += [{"num_stages": count} for count in STAGES if _has_dot(kernel)]
    tried += kernel.site.configs[:MOST_CONFIGS]
    yield _some(study, [edit for settings in tried if (edit := _edit(kernel, settings))])


def rewrites(study: KernelStudy) -> Iterator[Sequence[Edit]]:
    kernel = Kernel.of(study.source, study.case)
    safe = [rewrite for rewrite in REWRITES.values() if rewrite.applies(kernel)]
    yield _some(study, [edit for rewrite in safe for edit in rewrite.edits(kernel)])


def neighbours(study: KernelStudy) -> Iterator[Sequence[Edit]]:
    """Steps from the best settings so far, one setting at a time, for as long as that helps."""
    kernel = Kernel.of(study.source, study.case)
    for _ in range(MOST_STEPS if study.has_gpu else 0):
        best = next(
            (edit for edit, _ in study.ranking() if not edit.rewrite and not edit.body), None
        )
        if best is None:
            return
        current = {"num_warps": kernel.warps, **kernel.step.constants, **best.settings}
        names = ["num_warps", *(block.name for block in blocks.find_free(kernel))]
        steps = [{name: int(current[name] * by)} for name in names for by in (0.5, 2)]
        steps += [{"num_stages": count} for count in STAGES if _has_dot(kernel)]
        edits = (_edit(kernel, {**best.settings, **step}) for step in steps)
        yield [edit for edit in edits if edit]


def _some(study: KernelStudy, edits: list[Edit]) -> list[Edit]:
    return edits if study.has_gpu else edits[:WITHOUT_GPU]


def _has_dot(kernel: Kernel) -> bool:
    """Only then does `num_stages` matter. A kernel in another file might have one."""
    return kernel.tree is None or "dot(" in ast.unparse(kernel.tree)


def _edit(kernel: Kernel, settings: Mapping[str, Any]) -> Edit | None:
    """None if it changes nothing, or is not worth compiling."""
    before = {"num_warps": kernel.warps, **kernel.step.constants, **kernel.step.options}
    changed = {name: value for name, value in settings.items() if before.get(name) != value}
    after: dict[str, Any] = before | changed
    if not changed or after["num_warps"] not in WARPS or changed.keys() & {*kernel.site.derived}:
        return None
    widest = max((after[name] for name in _blocks(kernel)), default=0)
    if widest > MOST_PER_THREAD * 32 * after["num_warps"]:
        return None
    words = (f"{name} {value} (was {before.get(name, 'unset')})" for name, value in changed.items())
    edit, grid = Edit("settings", ", ".join(sorted(words)), changed), kernel.grid
    for block in (block for block in blocks.find_free(kernel) if block.name in changed):
        size = changed[block.name]
        if not SMALLEST_BLOCK <= size <= LARGEST_BLOCK or not (fitted := block.grid(grid, size)):
            return None
        grid = fitted
    return edit if grid == kernel.grid else replace(edit, grid=grid)


def _blocks(kernel: Kernel) -> list[str]:
    """The constants that are the length of an `arange`."""
    text = ast.unparse(kernel.tree) if kernel.tree else ""
    return [n for n in kernel.step.constants if kernel.value(n) and f"arange(0, {n})" in text]
