"""Gates 3 and 4 judge a model's winners together. If one spoils the set, the rest get a turn.

Probes only choose whom to drop. What ships has passed a confirmation of its own, in a new process
and on new seeds, and there are so few of those that luck gets little chance.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.types import CaseTiming, Rejection, Verdict
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.search.confirm import Confirmation
from kernelopt.engine.search.study import Winner

MOST_CONFIRMATIONS = 4
MOST_TIMED = 2  # of those, how many may reach gate 4
SPARE_TIME = 1.3  # held back for the next confirmation, as a multiple of the longest so far

Winners = Sequence[Winner]


class Jury(Protocol):
    def confirm(self, winners: Winners) -> Confirmation:
        """Gates 3 and 4, in a process of their own."""

    def examine(self, winners: Winners) -> Verdict:
        """A probe with gate 3."""

    def time(self, winners: Winners) -> Sequence[CaseTiming]:
        """A probe with gate 4's timing. May raise `WorkerFailed`."""

    def is_worth_confirming(self, winners: Winners) -> bool: ...


@dataclass(frozen=True)
class Settled:
    winners: Winners
    confirmation: Confirmation  # of exactly those
    dropped: tuple[Rejection, ...] = ()


def settle(winners: Winners, jury: Jury, clock: Clock) -> Settled:
    # The largest savings come first, so that a part which is known to pass holds the most.
    winners = sorted(winners, key=lambda winner: -winner.saving_ms)
    started_s = clock.elapsed_s
    settled = Settled(winners, jury.confirm(winners))
    needed_s, timed = SPARE_TIME * (clock.elapsed_s - started_s), 0
    with contextlib.suppress(OutOfTime, WorkerFailed):
        for left in reversed(range(MOST_CONFIRMATIONS - 1)):
            timed += settled.confirmation.model.passed
            if len(settled.winners) < 2 or timed >= MOST_TIMED or clock.left_s < needed_s:
                break
            with clock.limit(clock.left_s - needed_s):
                spoilers = _spoilers(settled, jury, is_last=not left)
            rest = [each for at, each in enumerate(settled.winners) if at not in spoilers]
            if not spoilers or not rest or not jury.is_worth_confirming(rest):
                break
            dropped = [Rejection(_name(settled.winners[at]), why) for at, why in spoilers.items()]
            clock.say(f"confirming again without {len(dropped)} of the replacements")
            settled = Settled(rest, jury.confirm(rest), (*settled.dropped, *dropped))
    return settled


def _name(winner: Winner) -> str:
    return " + ".join(winner.region.kernels)


def _spoilers(settled: Settled, jury: Jury, *, is_last: bool) -> dict[int, Verdict]:
    """By their place among the winners, each with the reason."""
    winners, confirmation = settled.winners, settled.confirmation
    model, speed = confirmation.model, confirmation.performance
    if model.rule == "power":  # no fault of any one: this model can be judged only bit for bit
        return {at: model for at, winner in enumerate(winners) if winner.examined.accuracy}
    if model.status == "failed":
        return _wrong(winners, model, jury, is_last=is_last)
    if speed.rule in ("speedup", "regression"):
        return _slow(winners, confirmation.cases, jury)
    return {}


def _narrowed(count: int, is_sound: Callable[[int], bool]) -> tuple[int, int]:
    """Lengths of a sound prefix and of a spoiled one. They differ by 1 unless time runs out.

    With prefixes, two winners that fail only together are found too: the lesser one goes.
    """
    sound, spoiled = 0, count
    with contextlib.suppress(OutOfTime):
        while spoiled - sound > 1:
            middle = (sound + spoiled) // 2
            sound, spoiled = (middle, spoiled) if is_sound(middle) else (sound, middle)
    return sound, spoiled


def _wrong(winners: Winners, refusal: Verdict, jury: Jury, *, is_last: bool) -> dict[int, Verdict]:
    verdicts = {len(winners): refusal}

    def is_sound(length: int) -> bool:
        verdicts[length] = jury.examine(winners[:length])
        return verdicts[length].passed

    sound, spoiled = _narrowed(len(winners), is_sound)
    found = {sound: verdicts[spoiled]} if spoiled - sound == 1 else {}
    if found and not is_last:
        return found
    untested = replace(
        refusal, reason="the set failed, and no time or attempt was left to clear it"
    )
    return dict.fromkeys(range(sound, len(winners)), untested) | found


def _slow(winners: Winners, cases: Sequence[CaseTiming], jury: Jury) -> dict[int, Verdict]:
    """The winner at which half of the set's shortfall appears, if it does slow the call down."""

    def promised_ms(length: int) -> float:
        return sum(winner.saving_ms for winner in winners[:length])

    saved_ms = {0: 0.0, len(winners): _saved_ms(cases)}
    shortfall_ms = promised_ms(len(winners)) - saved_ms[len(winners)]
    noise_ms = sum(case.noise * case.baseline_ms for case in cases)
    if shortfall_ms <= 2 * noise_ms:
        return {}

    def is_sound(length: int) -> bool:
        saved_ms[length] = _saved_ms(jury.time(winners[:length]))
        return promised_ms(length) - saved_ms[length] < shortfall_ms / 2

    sound, spoiled = _narrowed(len(winners), is_sound)
    harm_ms = saved_ms[sound] - saved_ms[spoiled]
    if spoiled - sound > 1 or harm_ms <= noise_ms:
        return {}
    detail = f"it is faster alone, but makes the whole call {harm_ms:.3g} ms slower"
    return {sound: failed("performance", "regression", detail)}


def _saved_ms(cases: Sequence[CaseTiming]) -> float:
    return sum(case.baseline_ms * (1 - 1 / case.speedup) for case in cases)
