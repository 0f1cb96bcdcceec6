"""Collects written kernels and their scratch buffers into a launch plan."""

import itertools
import math

from kernelopt.engine.codegen.emit.kernel import COMBINERS, Emitter, Kernel
from kernelopt.engine.codegen.ir.tiling import Tiling
from kernelopt.engine.codegen.ir.values import Gather, Stage, Unsupported
from kernelopt.engine.codegen.passes.dynamic_sizes import Pinned
from kernelopt.engine.core.plan import LaunchPlan, Region, Scratch, Step, make_module
from kernelopt.engine.gates.static import pointer_argument

WARP = 32
MOST_WARPS = 32


class Program:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._batch = region.batch if isinstance(region, Pinned) else None
        self._scratch: list[Scratch] = []
        self._launches: list[tuple[Kernel, Tiling]] = []

    def new_scratch(self, dtype: str, numel: int) -> Scratch:
        self._scratch.append(Scratch(f"scratch{len(self._scratch)}", dtype, str(numel)))
        return self._scratch[-1]

    def bound(self, stage: Stage, tiling: Tiling) -> Tiling:
        """For as many samples as each launch is given, if that varies."""
        return self._batch.bound(stage, tiling) if self._batch else tiling

    def add(self, stage: Stage, tiling: Tiling, kernel: Kernel | None = None) -> None:
        """A kernel that is already written must be for a tiling that is already bound."""
        _check_in_place(stage, tiling)
        tiling = self.bound(stage, tiling)
        self._launches.append((kernel or Emitter(stage, tiling).kernel(), tiling))

    def plan(self, elements: int, per_thread: int) -> LaunchPlan:
        """With blocks of about that many elements."""
        title = self._region.baseline.steps[-1].kernel.rpartition("_")[0]
        bodies, steps = "".join(kernel.body for kernel, _ in self._launches), []
        functions = [
            f"@triton.jit\ndef {name}(a, b):\n    return {combined}\n"
            for name, combined in COMBINERS.items()
            if name in bodies
        ]
        for number, (kernel, tiling) in enumerate(self._launches):
            step = self._step(f"{title}_{number}", kernel, tiling, elements, per_thread)
            names = [argument.name for argument in step.arguments]
            names += [f"{block}: tl.constexpr" for block in step.constants]
            functions.append(f"@triton.jit\ndef {step.kernel}({', '.join(names)}):\n{kernel.body}")
            steps.append(step)
        return LaunchPlan(make_module(functions), tuple(steps), tuple(self._scratch))

    def _step(
        self, name: str, kernel: Kernel, tiling: Tiling, elements: int, per_thread: int
    ) -> Step:
        sizes = tiling.blocks(elements)
        tile = math.prod(sizes.get(dim, dim.largest_block) for dim in tiling.tile)
        warps = max(1, min(MOST_WARPS, tile // (WARP * per_thread)))
        options = {**self._region.baseline.steps[-1].options, "num_warps": warps, "num_stages": 1}
        pointers = sorted(
            kernel.pointers.items(), key=lambda pair: (pair[1][0], len(pair[1]), pair[1])
        )
        arguments = [
            pointer_argument(self._region, self._scratch, buffer, own) for buffer, own in pointers
        ]
        programs = kernel.programs
        if self._batch and tiling.per_sample:
            arguments.append(samples := self._batch.argument)
            programs = programs.replace(samples.name, f"({samples.value})")
        return Step(
            kernel=name,
            arguments=tuple(arguments),
            constants={block: sizes[dim] for dim, block in kernel.blocks.items()},
            grid=(programs, "1", "1"),
            options={**options, "debug": "tl.device_assert" in kernel.body},
            tunable={block: dim.largest_block for dim, block in kernel.blocks.items()},
        )


def _check_in_place(stage: Stage, tiling: Tiling) -> None:
    """An element may be overwritten only if no other program, and no later step, reads it."""
    for store, load in itertools.product(stage.stores, stage.loads):
        if store.pointer != load.pointer:
            continue
        axes = store.index.axes
        loops = [dim for dim in tiling.row if dim.mode == "loop" and axes & set(dim.axes)]
        is_private = all(axes.issuperset(dim.axes) for dim in (*tiling.grid, *loops))
        if not is_private or load.index != store.index or isinstance(load, Gather):
            raise Unsupported("it would overwrite what is still to be read")
