"""Gates 3 and 4 judge a target's winners together. Bisection drops the one that spoils the set.

Probes only choose what to drop. What ships has passed a confirmation of its own, in a new process
and on new seeds, and there are so few of those that luck gets little chance.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import geometric_mean

from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import CaseTiming, Rejection, Verdict
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.search.confirm import Confirmation
from kernelopt.engine.search.validator import Confirmed, Validator, Winners

MAX_CONFIRMATIONS = 4
MAX_TIMED = 2  # of those, how many may reach gate 4
SPARE_TIME = 1.3  # held back for the next confirmation, as a multiple of the first
HELD_AFTER_A_PASS = 1.5  # times as much, so that a vain look leaves the next stage its time
MIN_HIDDEN_LOSS = 0.01  # of the call and beyond its noise, to look for a loser in a set that passed
MAX_FORGONE = 0.25  # of a saving that a probe has seen, to be surer of passing gate 4

Culprits = dict[int, Verdict]  # by their index among the winners


def confirm_and_bisect(
    winners: Winners,
    validator: Validator,
    is_worthwhile: Callable[[Winners], bool],
    clock: Clock,
    later_confirms: float = 0.0,  # the time to leave to a later stage, in confirmations
) -> Confirmed:
    # The largest savings come first, so that a prefix which is known to pass holds the most.
    winners = sorted(winners, key=lambda winner: -winner.saving_ms)
    started_s = clock.elapsed_s
    last = validator.confirm(winners)
    first_s, timed = clock.elapsed_s - started_s, 0
    needed_s, own_s = SPARE_TIME * first_s, clock.left_s - later_confirms * first_s
    with clock.limit(own_s), ignoring("bisecting", OutOfTime, WorkerFailed):
        for left in reversed(range(MAX_CONFIRMATIONS - 1)):
            timed += last.confirmation.model.passed
            if len(last.winners) < 2 or timed >= MAX_TIMED or clock.left_s < needed_s:
                break
            held_s = needed_s if last.confirmation.stopped_at else HELD_AFTER_A_PASS * needed_s
            if clock.left_s - held_s < held_s - needed_s:  # too little for a single probe
                break
            with clock.limit(clock.left_s - held_s):
                culprits = _find_culprits(last, validator, is_last=not left)
            rest = [each for at, each in enumerate(last.winners) if at not in culprits]
            if not culprits or not rest or not is_worthwhile(rest):
                break
            dropped = [Rejection(last.winners[at].site.name, why) for at, why in culprits.items()]
            clock.say(f"confirming again without {len(dropped)} of the winners")
            again = replace(validator.confirm(rest), dropped=(*last.dropped, *dropped))
            if not last.confirmation.stopped_at and _is_refused_harmlessly(again.confirmation):
                break
            last = again
    return last


def _is_refused_harmlessly(found: Confirmation) -> bool:
    """Tell whether a set stopped for a reason that casts no doubt on its winners' results."""
    is_wrong = found.model.status == "failed" and found.model.rule not in ("memory", "timeout")
    return bool(found.stopped_at) and not is_wrong


def _find_culprits(last: Confirmed, validator: Validator, *, is_last: bool) -> Culprits:
    winners, model = last.winners, last.confirmation.model
    if model.rule == "power":  # no winner is at fault: this model can be judged only bit for bit
        return {at: model for at, winner in enumerate(winners) if winner.examined.accuracy}
    if model.status == "failed":
        return _find_wrong(winners, model, validator, is_last=is_last)
    if last.confirmation.performance.rule in ("speedup", "regression"):
        prefixes, slow = _Prefixes(last, validator), Culprits()
        with ignoring("narrowing the culprit down", OutOfTime, WorkerFailed):
            slow = prefixes.find_slow()
        return slow | prefixes.find_surplus(slow)
    if not last.confirmation.stopped_at and any(it.site.fuses_with_neighbors for it in winners):
        return _Prefixes(last, validator, MIN_HIDDEN_LOSS).find_slow()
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


class _Prefixes:
    """This times prefixes of the winners, and keeps what each saves of the whole call."""

    def __init__(self, last: Confirmed, validator: Validator, min_share: float = 0.0) -> None:
        self._winners, self._validator, cases = last.winners, validator, last.confirmation.cases
        self._saved_ms = {0: 0.0, len(last.winners): _sum_saved_ms(cases)}  # by length
        self._passing: list[int] = []  # the lengths that were fast enough for gate 4
        self._noise_ms = sum((case.noise + min_share) * case.baseline_ms for case in cases)

    def find_slow(self) -> Culprits:
        """Find a winner that slows the call, by halving the span that falls furthest short."""
        span = 0, len(self._winners)
        while (harm_ms := self._max_harm_ms(span)) > self._noise_ms:
            start, end = span
            if end - start == 1:
                harm = f"it is faster alone, but makes the whole call {harm_ms:.3g} ms slower"
                return {start: failed("performance", "regression", harm)}
            middle = (start + end) // 2
            timed = self._validator.probe_speed(self._winners[:middle])
            self._saved_ms[middle] = _sum_saved_ms(timed)
            if geometric_mean(case.speedup for case in timed) >= self._validator.min_speedup:
                self._passing.append(middle)
            span = max((start, middle), (middle, end), key=self._max_harm_ms)
        return {}

    def _max_harm_ms(self, span: tuple[int, int]) -> float:
        """Return what its least winner costs, if all the others save what they promised."""
        start, end = span
        others_ms = sum(winner.saving_ms for winner in self._winners[start : end - 1])
        return others_ms - (self._saved_ms[end] - self._saved_ms[start])

    def find_surplus(self, culprits: Culprits) -> Culprits:
        """Return the winners past the fastest prefix, unless they promise enough to risk it.

        Gate 4 has one more try, and no probe has seen them without the culprit. In a launch-bound
        call there may be no culprit at all, since each small winner costs the host a little.
        """
        best = max(self._passing, key=self._saved_ms.__getitem__, default=0)
        lead_ms = self._saved_ms[best] - self._saved_ms[len(self._winners)]
        rest = [at for at in range(best, len(self._winners)) if at not in culprits]
        promised_ms = sum(self._winners[at].saving_ms for at in rest)
        is_worth_the_risk = culprits and promised_ms > MAX_FORGONE * self._saved_ms[best]
        if not best or lead_ms <= self._noise_ms or is_worth_the_risk:
            return {}
        detail = f"the call was {lead_ms:.3g} ms faster with only the {best} that save most"
        return dict.fromkeys(rest, failed("performance", "regression", detail))


def _sum_saved_ms(cases: Sequence[CaseTiming]) -> float:
    return sum(case.baseline_ms * (1 - 1 / case.speedup) for case in cases)
