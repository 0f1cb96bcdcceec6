"""Over which of a region's dynamic sizes a candidate holds."""

import re

from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Candidate, Region
from kernelopt.engine.search.evaluate import Evaluator

SLOWEST = 1.02  # times the compiler's own kernels


def verified_below(
    evaluator: Evaluator, region: Region, candidate: Candidate
) -> tuple[Region, ...] | None:
    """The smaller sizes, from the top, at which it passes gate 2 and is no slower.

    None if it is wrong at any size that it was tried at.
    """
    plan = candidate.plan
    if not re.search(r"\bn\d+\b", str(codec.encode([plan.steps, plan.scratch]))):
        return ()  # it was written for one size
    verified: list[Region] = []
    for smaller in region.smaller:
        [(_, trial)] = evaluator.screen(smaller, [candidate], lambda: float("inf"))
        if trial.verdict:
            return None
        if (trial.time_ms or 0.0) > SLOWEST * (evaluator.baseline_ms(smaller) or 0.0):
            break
        verdict = evaluator.examine(smaller, candidate).verdict
        if not verdict or not verdict.passed:
            return None
        verified.append(smaller)
    return tuple(verified)
