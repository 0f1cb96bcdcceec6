"""Takes a region's library call over, with the kernels in `engine/compete`."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from kernelopt.engine.backends.inductor.proposers.configs import LARGE_SHARE
from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.codegen.ir import Unsupported
from kernelopt.engine.codegen.library.call_site import read_call_site
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.codegen.library.shared_memory import fits, shrink_to_fit
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.search.local_search import hill_climb
from kernelopt.engine.search.tuner import MAX_FINALISTS

NAME = "compete"
# Times the fastest's, the compiler's included. Other configs, and a climb, make up for less.
HOPELESS, MOST_CLIMBED = 2.0, 1.3
CLOSE_TO_THE_LIMIT = 1.25
CLIMB_ROUNDS = 3
WORTH_ANOTHER_ROUND = 1.03
UNLIKE_ITS_SIBLING = 1.15


@dataclass(frozen=True)
class Offered(Candidate):
    offer: Choice = field(compare=False)


def propose(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    """The likeliest of each kind, the rest of those that could win, and a climb from the best."""
    found = find_choices(
        tuner.site.region, tuner.context.capability, with_algebra=tuner.context.settings.algebra
    )
    if not tuner.has_gpu:
        yield _candidates(found)
        return
    found = [offer for offer in found if offer.min_ms < (tuner.site.region.time_ms or math.inf)]
    if found and (inherited := _inherited(tuner)):
        unmovable = [offer for offer in found if not offer.move_to]
        yield _candidates([*unmovable, *(offer for offer, _ in inherited)])
        ratios = [ms / inherited[0][1] for _, ms in _movable(tuner)]
        if ratios and 1 / UNLIKE_ITS_SIBLING < ratios[0] < UNLIKE_ITS_SIBLING:
            return
    yield _candidates(offer for offer, _ in _first_of_each_kind((offer, 0.0) for offer in found))
    hopeless = _hopeless_kinds(tuner)
    yield _candidates(offer for offer in found if offer.method not in hopeless)
    yield from _climb(tuner)


def _candidates(some: Iterable[Choice]) -> list[Candidate]:
    return [Offered(offer.plan, NAME, offer.description, offer) for offer in some]


def _timed(tuner: RegionTuner) -> list[tuple[Choice, float]]:
    return [(each.offer, ms) for each, ms in tuner.ranking() if isinstance(each, Offered)]


def _movable(tuner: RegionTuner) -> list[tuple[Choice, float]]:
    return [(offer, ms) for offer, ms in _timed(tuner) if offer.move_to]


def _first_of_each_kind(timed: Iterable[tuple[Choice, float]]) -> list[tuple[Choice, float]]:
    firsts: dict[str, tuple[Choice, float]] = {}
    for offer, ms in timed:
        firsts.setdefault(offer.method, (offer, ms))
    return list(firsts.values())


def _hopeless_kinds(tuner: RegionTuner) -> set[str]:
    """In a region with little to gain, all kinds but the fastest."""
    timed = _first_of_each_kind(_timed(tuner))
    if tuner.share_left() < LARGE_SHARE:
        is_close = tuner.speedup() * MOST_CLIMBED > 1
        return {offer.method for offer, _ in (timed[1:] if is_close else timed)}
    rivals = [ms for offer, ms in timed if offer.plan.scheme != "algebra"]
    best_ms = min([tuner.site.region.time_ms or math.inf, *rivals])
    return {offer.method for offer, ms in timed if ms > HOPELESS * best_ms}


def _inherited(tuner: RegionTuner) -> list[tuple[Choice, float]]:
    """The best methods of a region that does the call's work alike, and their times there."""
    with contextlib.suppress(Unsupported):
        around = read_call_site(tuner.site.region)
        for sibling in (it for it in tuner.earlier if it.site.shares_library_call(tuner.site)):
            movable = _movable(sibling) if sibling.was_completed else []
            if movable and around.is_like(read_call_site(sibling.site.region)):
                best = _first_of_each_kind(movable)[:MAX_FINALISTS]
                moved = ((offer.move_to(around), ms) for offer, ms in best if offer.move_to)
                return [(shrink_to_fit(offer, tuner.context.capability), ms) for offer, ms in moved]
    return []


def _climb(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    def best() -> tuple[Choice, float] | None:
        return next(iter(_timed(tuner)), None)

    if _is_worth_climbing(tuner):
        climb = hill_climb(
            best, CLIMB_ROUNDS, WORTH_ANOTHER_ROUND, lambda: _is_worth_climbing(tuner)
        )
        for offer in climb:
            yield _candidates(
                near for near in offer.neighbors() if fits(near, tuner.context.capability)
            )


def _is_worth_climbing(tuner: RegionTuner) -> bool:
    is_far = tuner.share_left() >= LARGE_SHARE and tuner.roofline_ratio() > CLOSE_TO_THE_LIMIT
    return is_far and tuner.speedup() * MOST_CLIMBED > 1
