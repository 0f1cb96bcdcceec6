"""Asks Inductor to write a region again, under options that it does not use by default."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.codegen.parse_triton import can_parse
from kernelopt.engine.core.plan import Candidate, LaunchPlan
from kernelopt.engine.core.protocol import Regenerate
from kernelopt.engine.processes.pool import COMPILE_TIMEOUT_S

NAME = "regenerate"
LEAST_SHARE = 0.01  # of the call, that the region could still save


@dataclass(frozen=True)
class Variant:
    description: str
    options: dict[str, Any]
    when: str  # a pattern in the region's source: each variant costs a compile of the model


VARIANTS = (
    Variant(
        "regenerated with N-d tiling, which needs less index arithmetic",
        {"triton.prefer_nd_tiling": True, "triton.max_tiles": 3, "triton.tile_reductions": True},
        when=r"index (%|//) ",
    ),
    Variant(
        "regenerated with small windows unrolled",
        {"unroll_reductions_threshold": 130},
        when=r"r0_numel = (\d\d?|1[0-2]\d)\n",
    ),
    Variant(
        "regenerated with a loop over the row in place of one block",
        {"triton.persistent_reductions": False},
        when=r"R0_BLOCK: tl\.constexpr = ",
    ),
    Variant(
        "regenerated with the reduction in one launch",
        {"split_reductions": False},
        when=r"(?s)r0_numel = .*@triton\.jit.*r0_numel = ",
    ),
    Variant(
        "regenerated with intermediate results recomputed instead of stored",
        {
            "realize_reads_threshold": 64,
            "realize_acc_reads_threshold": 64,
            "realize_opcount_threshold": 256,
        },
        when=r"(?s)tl\.store.*@triton\.jit.*tl\.store",
    ),
)


def _may_add_something(tuner: RegionTuner) -> bool:
    """Rescheduling does all this and more, for the kernels that it can read."""
    region = tuner.site.region
    has_temporary = any(buffer.is_written and not buffer.is_output for buffer in region.buffers)
    is_one_job = len(region.kernels) == 1 or has_temporary
    return is_one_job and tuner.share_left() >= LEAST_SHARE and not can_parse(region.baseline)


def propose(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    if tuner.has_gpu and not _may_add_something(tuner):
        return
    for variant in VARIANTS:
        applies = re.search(variant.when, tuner.site.region.baseline.source)
        if applies and (plan := _regenerate(tuner, variant.options)):
            yield [Candidate(plan, NAME, variant.description)]


def _regenerate(tuner: RegionTuner, options: dict[str, Any]) -> LaunchPlan | None:
    """Return the region as Inductor writes it under other options, if that is any different.

    One compile of the model serves all its regions. Inductor may not support an option.
    """
    compile_s = tuner.site.capture.compile_s
    timeout_s, has_time = COMPILE_TIMEOUT_S + 3 * compile_s, compile_s < tuner.time_left_s()
    plans = tuner.evaluator.ask_once(Regenerate(options), timeout_s, may_ask=has_time)
    return plans.get(tuner.site.id) if plans else None
