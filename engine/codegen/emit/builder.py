"""Collects kernels, their launches and their scratch buffers into a launch plan."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelopt.engine.codegen.emit.kernel import COMBINERS, Emitter
from kernelopt.engine.codegen.ir import Dim, Layout, Stage, Tiling, Unsupported
from kernelopt.engine.codegen.ir.values import Gather
from kernelopt.engine.codegen.passes.dynamic_sizes import SAMPLES, find_batch
from kernelopt.engine.codegen.tidy import Caption, caption_stage, make_title, summarize, tidy
from kernelopt.engine.core.plan import (
    KERNEL_PREFIX,
    Argument,
    LaunchPlan,
    Region,
    Scratch,
    Step,
    make_module,
)
from kernelopt.engine.gates.static import pointer_argument

WARP_SIZE = 32
MAX_WARPS = 32

# About how many elements a tile has, and a thread. A stage's block sizes and warps follow from it.
BlockConfig = tuple[int, int]


class PlanBuilder:
    """A plan builder collects the launches that stand in for one region, in order."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._batch = find_batch(region)
        self._scratch: list[Scratch] = []
        self._steps: list[Step] = []
        self._kernels: list[str] = []
        self._captions: dict[int, Caption] = {}  # by step
        self.helpers: dict[str, None] = {}  # the source of the jit functions that kernels call
        self._tilings: dict[int, tuple[Tiling, dict[Dim, str], BlockConfig | None]] = {}  # by step

    def add_scratch(self, dtype: str, numel: object) -> str:
        """Add a scratch buffer, and return its pointer."""
        name = f"scratch{len(self._scratch)}"
        self._scratch.append(Scratch(name, dtype, self.write_size(numel)))
        return name

    def write_size(self, count: object) -> str:
        """Return a number, or a kernel's code for one, as a size expression."""
        return self._batch.write_size(str(count)) if self._batch else str(count)

    def make_argument(self, name: str, buffer: str) -> Argument:
        return pointer_argument(self._region, self._scratch, buffer, name)

    def add_stage(
        self,
        stage: Stage,
        tiling: Tiling,
        emitter: Callable[[Stage, Tiling], Emitter] = Emitter,
        config: BlockConfig | None = None,
    ) -> None:
        """Add a launch of the stage. Without a config of its own, it gets that of `build`."""
        _check_in_place(stage, tiling)
        tiling = self._batch.bind(stage, tiling) if self._batch else tiling
        kernel = emitter(stage, tiling).emit_kernel()
        if kernel.setup:
            self.add_stage(kernel.setup, Layout(kernel.setup).list_tilings()[0])
        pointers = sorted(kernel.pointers.items(), key=lambda p: (p[1][0], len(p[1]), p[1]))
        arguments, grid = [self.make_argument(name, to) for to, name in pointers], kernel.programs
        self._tilings[len(self._steps)] = tiling, kernel.blocks, config
        constants = {**dict.fromkeys(kernel.blocks.values()), **kernel.tables}
        baseline = self._region.baseline
        title = make_title(baseline.steps[-1].kernel)
        caption = caption_stage(stage, kernel.pointers, title, summarize(baseline))
        self.add_kernel(caption, kernel.body, arguments, constants, [grid])

    def add_kernel(
        self,
        caption: Caption,
        body: str,
        arguments: Sequence[Argument],
        constants: Mapping[str, Any],
        grid: Sequence[object],
        warps: int = 1,
        stages: int = 1,
        **flags: bool,
    ) -> None:
        """Add a launch of a kernel that is already written. `flags` are for the compiler."""
        name = f"{KERNEL_PREFIX}{len(self._steps)}"
        self._captions[len(self._steps)] = caption
        if self._batch and re.search(rf"\b{SAMPLES}\b", body):
            arguments = [*arguments, self._batch.argument]
        parameters = [*(a.name for a in arguments), *(f"{c}: tl.constexpr" for c in constants)]
        self._kernels.append(f"@triton.jit\ndef {name}({', '.join(parameters)}):\n{body}")
        asserts = "tl.device_assert" in body
        self.add_launch(name, arguments, constants, grid, warps, stages, debug=asserts, **flags)

    def add_launch(
        self,
        kernel: str,
        arguments: Sequence[Argument],
        constants: Mapping[str, Any],
        grid: Sequence[object],
        warps: int = 1,
        stages: int = 1,
        **flags: bool,
    ) -> None:
        """Add a launch of a kernel or a helper that the plan has."""
        baseline = self._region.baseline.steps
        own = {"num_warps": warps, "num_stages": stages, "debug": False}
        options = {**(baseline[-1].options if baseline else {}), **own, **flags}
        x, y, z = map(self.write_size, (*grid, 1, 1)[:3])
        self._steps.append(Step(kernel, tuple(arguments), dict(constants), (x, y, z), options))

    def build(self, config: BlockConfig | None = None) -> LaunchPlan:
        """Return the plan. Stages that have no config need one, and it may build several."""
        steps = list(self._plan.steps)
        for number, (tiling, blocks, own) in self._tilings.items():
            chosen = own or config
            assert chosen
            steps[number] = _configure(steps[number], tiling, blocks, chosen)
        return replace(self._plan, steps=tuple(steps))

    @functools.cached_property
    def _plan(self) -> LaunchPlan:
        combiners = [
            f"@triton.jit\ndef {name}(a, b):\n    return {combined}\n"
            for name, combined in COMBINERS.items()
            if any(name in kernel for kernel in self._kernels)
        ]
        source = make_module([*combiners, *self.helpers, *self._kernels])
        captions = [self._captions.get(at, Caption("")) for at in range(len(self._steps))]
        return tidy(LaunchPlan(source, tuple(self._steps), tuple(self._scratch)), captions)


def _configure(step: Step, tiling: Tiling, blocks: dict[Dim, str], config: BlockConfig) -> Step:
    elements, per_thread = config
    sizes = tiling.choose_blocks(elements)
    tile = math.prod(sizes.get(dim, dim.max_block) for dim in tiling.tile)
    warps = max(1, min(MAX_WARPS, tile // (WARP_SIZE * per_thread)))
    step = step.configure({block: sizes[dim] for dim, block in blocks.items()}, warps)
    return replace(step, tunable={block: dim.max_block for dim, block in blocks.items()})


def _check_in_place(stage: Stage, tiling: Tiling) -> None:
    """Refuse to overwrite an element that another program or a later iteration reads."""
    for store, load in itertools.product(stage.stores, stage.loads):
        if store.pointer != load.pointer:
            continue
        axes = store.index.axes
        loops = [dim for dim in tiling.row if dim.mode == "loop" and axes & set(dim.axes)]
        is_private = all(axes.issuperset(dim.axes) for dim in (*tiling.grid, *loops))
        if not is_private or load.index != store.index or isinstance(load, Gather):
            raise Unsupported("it would overwrite what is still to be read")
