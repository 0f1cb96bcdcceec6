"""Gates 3 and 4 judge a target's winners together. Bisection drops the one that spoils the set.

Probes only choose what to drop. What ships has passed a confirmation of its own, in a new process
and on new seeds, and there are so few of those that luck gets little chance.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import CaseTiming, Rejection, Verdict
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.search.validator import Confirmed, Validator, Winners

MAX_CONFIRMATIONS = 4
MAX_TIMED = 2  # of those, how many may reach gate 4
SPARE_TIME = 1.3  # held back for the next confirmation, as a multiple of the first

Culprits = dict[int, Verdict]  # by their index among the winners


def confirm_and_bisect(
    winners: Winners, validator: Validator, is_worthwhile: Callable[[Winners], bool], clock: Clock
) -> Confirmed:
    # The largest savings come first, so that a prefix which is known to pass holds the most.
    winners = sorted(winners, key=lambda winner: -winner.saving_ms)
    started_s = clock.elapsed_s
    last = validator.confirm(winners)
    needed_s, timed = SPARE_TIME * (clock.elapsed_s - started_s), 0
    with ignoring("bisecting", OutOfTime, WorkerFailed):
        for left in reversed(range(MAX_CONFIRMATIONS - 1)):
            timed += last.confirmation.model.passed
            if len(last.winners) < 2 or timed >= MAX_TIMED or clock.left_s < needed_s:
                break
            with clock.limit(clock.left_s - needed_s):
                culprits = _find_culprits(last, validator, is_last=not left)
            rest = [each for at, each in enumerate(last.winners) if at not in culprits]
            if not culprits or not rest or not is_worthwhile(rest):
                break
            dropped = [Rejection(last.winners[at].site.name, why) for at, why in culprits.items()]
            clock.say(f"confirming again without {len(dropped)} of the winners")
            last = replace(validator.confirm(rest), dropped=(*last.dropped, *dropped))
    return last


def _find_culprits(last: Confirmed, validator: Validator, *, is_last: bool) -> Culprits:
    winners, model = last.winners, last.confirmation.model
    if model.rule == "power":  # no winner is at fault: this model can be judged only bit for bit
        return {at: model for at, winner in enumerate(winners) if winner.examined.accuracy}
    if model.status == "failed":
        return _find_wrong(winners, model, validator, is_last=is_last)
    if last.confirmation.performance.rule in ("speedup", "regression"):
        return _find_slow(winners, last.confirmation.cases, validator)
    return {}


def _bisect(count: int, is_good: Callable[[int], bool]) -> tuple[int, int]:
    """Return the lengths of a good prefix and a bad one. They differ by 1 unless time runs out.

    With prefixes, two winners that fail only together are found too, and the lesser one goes.
    """
    good, bad = 0, count
    with ignoring("narrowing the culprit down", OutOfTime):
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if is_good(middle) else (good, middle)
    return good, bad


def _find_wrong(
    winners: Winners, refusal: Verdict, validator: Validator, *, is_last: bool
) -> Culprits:
    verdicts = {len(winners): refusal}

    def is_good(length: int) -> bool:
        verdicts[length] = validator.probe_correctness(winners[:length])
        return verdicts[length].passed

    good, bad = _bisect(len(winners), is_good)
    found = {good: verdicts[bad]} if bad - good == 1 else {}
    if found and not is_last:
        return found
    reason = "the set failed, and no time or attempt was left to clear it"
    return dict.fromkeys(range(good, len(winners)), replace(refusal, reason=reason)) | found


def _find_slow(winners: Winners, cases: Sequence[CaseTiming], validator: Validator) -> Culprits:
    """Find the winner at which half of the set's shortfall appears, if it slows the call down."""

    def promised_ms(length: int) -> float:
        return sum(winner.saving_ms for winner in winners[:length])

    saved_ms = {0: 0.0, len(winners): _sum_saved_ms(cases)}
    shortfall_ms = promised_ms(len(winners)) - saved_ms[len(winners)]
    noise_ms = sum(case.noise * case.baseline_ms for case in cases)
    if shortfall_ms <= 2 * noise_ms:
        return {}

    def is_good(length: int) -> bool:
        saved_ms[length] = _sum_saved_ms(validator.probe_speed(winners[:length]))
        return promised_ms(length) - saved_ms[length] < shortfall_ms / 2

    good, bad = _bisect(len(winners), is_good)
    harm_ms = saved_ms[good] - saved_ms[bad]
    if bad - good > 1 or harm_ms <= noise_ms:
        return {}
    detail = f"it is faster alone, but makes the whole call {harm_ms:.3g} ms slower"
    return {good: failed("performance", "regression", detail)}


def _sum_saved_ms(cases: Sequence[CaseTiming]) -> float:
    return sum(case.baseline_ms * (1 - 1 / case.speedup) for case in cases)
