"""Gate 3 requires the whole model to equal the baseline bitwise, or be as close to float64."""

from collections.abc import Collection
from dataclasses import replace

from kernelopt.engine.core.measurements import Examination
from kernelopt.engine.core.protocol import Launches
from kernelopt.engine.core.types import Verdict
from kernelopt.engine.gates import numeric
from kernelopt.engine.gates.verdicts import failed

INFORMATIVE_CASES = 1


def judge(examination: Examination) -> Verdict:
    return numeric.judge("model", examination, INFORMATIVE_CASES)


def judge_patched(launches: Launches, names: Collection[str], examination: Examination) -> Verdict:
    for name in sorted(names):
        if not launches.hits.get(name):
            why = "".join(f" ({miss})" for miss in launches.misses[:1])
            return failed("model", "launch", f"{name} never ran in the patched model{why}")
    if launches.candidate_library_calls != launches.baseline_library_calls:
        return failed("model", "library", "the patched model's library calls are not the same")
    verdict = judge(examination)
    others = "other " if launches.taken_over else ""
    ran = f"every replacement launched, and the {others}library calls are unchanged"
    return replace(verdict, reason=f"{verdict.reason}; {ran}") if verdict.passed else verdict
