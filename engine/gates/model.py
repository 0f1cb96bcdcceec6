"""Gate 3 requires the whole model to equal the baseline bitwise, or be as close to float64."""

from collections.abc import Collection
from dataclasses import replace

from kernelopt.engine.core.measurements import Examination
from kernelopt.engine.core.protocol import Launches
from kernelopt.engine.core.recording import Rehearsal
from kernelopt.engine.core.types import Verdict
from kernelopt.engine.gates import numeric
from kernelopt.engine.gates.verdicts import failed

INFORMATIVE_CASES = 1


def judge(examination: Examination) -> Verdict:
    return numeric.judge("model", examination, INFORMATIVE_CASES)


def judge_patched(launches: Launches, names: Collection[str], examination: Examination) -> Verdict:
    if refusal := _require_launches(names, launches, "the patched model"):
        return refusal
    if launches.candidate_library_calls != launches.baseline_library_calls:
        return failed("model", "library", "the patched model's library calls are not the same")
    verdict = judge(examination)
    others = "other " if launches.taken_over else ""
    ran = f"every replacement launched, and the {others}library calls are unchanged"
    if launches.is_rewritten:
        ran = "every rewrite and replacement took effect"
    return replace(verdict, reason=f"{verdict.reason}; {ran}") if verdict.passed else verdict


def judge_rehearsal(rehearsal: Rehearsal, names: Collection[str], so_far: Verdict) -> Verdict:
    """Go on with a verdict that has passed, after the command has run on the patched checkout."""
    refusal = _require_launches(names, rehearsal, "the command, on the patched checkout")
    return refusal or replace(so_far, reason=f"{so_far.reason}; each launched in the command too")


def _require_launches(
    names: Collection[str], seen: Launches | Rehearsal, where: str
) -> Verdict | None:
    for name in sorted(names):
        if not seen.hits.get(name):
            why = "".join(f" ({miss})" for miss in seen.misses[:1])
            return failed("model", "launch", f"{name} never ran in {where}{why}")
    return None
