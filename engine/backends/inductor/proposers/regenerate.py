"""Asks Inductor to write a region again, under options that it does not use by default."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from kernelopt.engine.backends.inductor.proposers.recipes import make_candidate
from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.codegen.ir import Unsupported, require
from kernelopt.engine.codegen.parse_triton import can_parse
from kernelopt.engine.codegen.tidy import tidy_compiled
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.plan import Candidate, LaunchPlan
from kernelopt.engine.core.protocol import Regenerate
from kernelopt.engine.core.types import Recipe
from kernelopt.engine.processes.pool import COMPILE_TIMEOUT_S

MIN_SHARE = 0.01  # of the call, that the region could still save

# Each variant costs a compile of the model, so it has a pattern that the source must match.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "N-d tiling": (
        r"index (%|//) ",
        {"triton.prefer_nd_tiling": True, "triton.max_tiles": 3, "triton.tile_reductions": True},
    ),
    "unrolled windows": (r"r0_numel = (\d\d?|1[0-2]\d)\n", {"unroll_reductions_threshold": 130}),
    "a looped reduction": (r"R0_BLOCK: tl\.constexpr = ", {"triton.persistent_reductions": False}),
    "an unsplit reduction": (
        r"(?s)r0_numel = .*@triton\.jit.*r0_numel = ",
        {"split_reductions": False},
    ),
    "recomputed intermediates": (
        r"(?s)tl\.store.*@triton\.jit.*tl\.store",
        {
            "realize_reads_threshold": 64,
            "realize_acc_reads_threshold": 64,
            "realize_opcount_threshold": 256,
        },
    ),
}


def propose(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    region = tuner.site.region
    with ignoring(f"regenerating {tuner.site.name}", Unsupported):
        if tuner.has_gpu:
            has_temporary = any(b.is_written and not b.is_output for b in region.buffers)
            require(len(region.kernels) == 1 or has_temporary, "its launches are independent")
            require(tuner.share_left() >= MIN_SHARE, "it could save too little")
            require(not can_parse(region.baseline), "the schedule rules do all this and more")
        for change, (pattern, options) in VARIANTS.items():
            if re.search(pattern, region.baseline.source) and (plan := _regenerate(tuner, options)):
                parameters = {"change": change, "options": options}
                recipe = Recipe("regenerate", "inductor-options", parameters)
                yield [make_candidate(tidy_compiled(plan), recipe)]


def _regenerate(tuner: RegionTuner, options: dict[str, Any]) -> LaunchPlan | None:
    """Return the region as Inductor writes it under other options, if that is any different.

    One compile of the model serves all its regions. Inductor may not support an option.
    """
    compile_s = tuner.site.capture.compile_s
    timeout_s, has_time = COMPILE_TIMEOUT_S + 3 * compile_s, compile_s < tuner.time_left_s()
    plans = tuner.evaluator.ask_once(Regenerate(options), timeout_s, may_ask=has_time)
    return plans.get(tuner.site.id) if plans else None
