"""Restates a window of Inductor's launches as a launch plan: plain jit functions and steps."""

from collections.abc import Sequence
from typing import Any

from kernelopt.engine.core.plan import Argument, LaunchPlan, Step, make_module
from kernelopt.engine.worker import compat
from kernelopt.runtime.windows import Kernel, Window

PLAIN_GRIDS = ("Grid1D", "Grid2D", "Grid3D", "Grid2DWithYZOverflow")
MAX_GRID_Y = 65535
MAX_NAME_LENGTH = 60


def is_plannable(window: Window) -> bool:
    kernels = (launch.kernel for launch in window.launches)
    return all(k.grid_type in PLAIN_GRIDS for k in kernels if isinstance(k, Kernel))


def build_plan(window: Window, called: Sequence[Any]) -> LaunchPlan:
    """Return the window's plan, with the launch configs that Inductor's autotuners chose."""
    functions, steps = [], []
    for index, (launch, run) in enumerate(zip(window.launches, called, strict=True)):
        if not isinstance(kernel := launch.kernel, Kernel):
            continue
        autotuner = run.__self__
        name = f"kernelopt_{kernel.operations[:MAX_NAME_LENGTH]}_{index}"
        for text in kernel.functions:
            renamed = text.replace(kernel.name, name).replace("_triton_helper_fn", f"_step{index}")
            functions.append(f"@triton.jit\n{renamed}\n")
        config = autotuner.launchers[0].config if autotuner.launchers else autotuner.configs[0]
        steps.append(
            _to_step(name, kernel, window.arguments[index], config, autotuner.inductor_meta)
        )
    return LaunchPlan(make_module(functions), tuple(steps))


def _to_step(
    name: str, kernel: Kernel, values: list[str], config: Any, hints: dict[str, Any]
) -> Step:
    meta = kernel.meta
    passed = dict(zip(kernel.parameters, values, strict=True))
    divisible = {position for (position,) in meta["configs"][0]}
    blocks = {key: size for key, size in config.kwargs.items() if key in meta["signature"]}
    options = {
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        "debug": hints.get("assert_indirect_indexing", True),  # keeps the bounds checks
        "sanitize_overflow": False,
        "enable_fp_fusion": meta.get("enable_fp_fusion", True),
    }
    if meta.get("disable_ftz"):
        options["enable_reflect_ftz"] = False
    return Step(
        kernel=name,
        arguments=tuple(
            Argument(parameter, kind, passed[parameter], position in divisible)
            for position, (parameter, kind) in enumerate(meta["signature"].items())
            if kind != "constexpr"
        ),
        constants={**meta["constants"], **blocks},
        grid=_build_grid(kernel.grid_type, passed, blocks),
        options=options,
        tunable={
            block: _max_block(block, passed)
            for block in blocks
            if block.removesuffix("BLOCK") in compat.get_max_blocks()
        },
    )


def _max_block(block: str, passed: dict[str, str]) -> int:
    """Return the largest safe block. Inductor drops masks that no block up to it would need."""
    prefix = block.removesuffix("BLOCK")
    return 1 if passed[f"{prefix.lower()}numel"] == "1" else int(compat.get_max_blocks()[prefix])


def _build_grid(kind: str, passed: dict[str, str], blocks: dict[str, int]) -> tuple[str, str, str]:
    def programs(axis: str) -> str:
        numel, block = passed.get(f"{axis}numel", "1"), f"{axis.upper()}BLOCK"
        return f"cdiv({numel}, {block})" if block in blocks else numel

    x, y, z = map(programs, "xyz")
    if kind == "Grid2DWithYZOverflow":
        folds = f"cdiv({y}, {MAX_GRID_Y})"
        return x, f"cdiv({y}, {folds})", folds
    return x, y, z
