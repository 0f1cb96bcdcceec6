"""Takes a region's library call over, with the kernels in `engine/compete`."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from kernelopt.engine.backends.inductor.proposers.configs import LARGE_SHARE
from kernelopt.engine.codegen.ir import Unsupported
from kernelopt.engine.codegen.library.call_site import read_call_site
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.codegen.library.shared_memory import fits, shrink_to_fit
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.search.study import MOST_FINALISTS, Study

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


def propose(study: Study) -> Iterator[Sequence[Candidate]]:
    """The likeliest of each kind, the rest of those that could win, and a climb from the best."""
    found = find_choices(study.region, study.capability, with_algebra=study.settings.algebra)
    if not study.has_gpu:  # nothing can be ranked, so the likeliest stands for them all
        yield _candidates(found[:1])
        return
    found = [offer for offer in found if offer.min_ms < (study.region.time_ms or math.inf)]
    if found and (inherited := _inherited(study)):
        unmovable = [offer for offer in found if not offer.move_to]
        yield _candidates([*unmovable, *(offer for offer, _ in inherited)])
        ratios = [ms / inherited[0][1] for _, ms in _movable(study)]
        if ratios and 1 / UNLIKE_ITS_SIBLING < ratios[0] < UNLIKE_ITS_SIBLING:
            return
    yield _candidates(offer for offer, _ in _first_of_each_kind((offer, 0.0) for offer in found))
    hopeless = _hopeless_kinds(study)
    yield _candidates(offer for offer in found if offer.method not in hopeless)
    yield from _climb(study)


def _candidates(some: Iterable[Choice]) -> list[Candidate]:
    return [Offered(offer.plan, NAME, offer.description, offer) for offer in some]


def _timed(study: Study) -> list[tuple[Choice, float]]:
    return [(each.offer, ms) for each, ms in study.ranking() if isinstance(each, Offered)]


def _movable(study: Study) -> list[tuple[Choice, float]]:
    return [(offer, ms) for offer, ms in _timed(study) if offer.move_to]


def _first_of_each_kind(timed: Iterable[tuple[Choice, float]]) -> list[tuple[Choice, float]]:
    firsts: dict[str, tuple[Choice, float]] = {}
    for offer, ms in timed:
        firsts.setdefault(offer.method, (offer, ms))
    return list(firsts.values())


def _hopeless_kinds(study: Study) -> set[str]:
    """In a region with little to gain, all kinds but the fastest."""
    timed = _first_of_each_kind(_timed(study))
    if study.share_left() < LARGE_SHARE:
        is_close = study.speedup() * MOST_CLIMBED > 1
        return {offer.method for offer, _ in (timed[1:] if is_close else timed)}
    rivals = [ms for offer, ms in timed if offer.plan.scheme != "algebra"]
    best_ms = min([study.region.time_ms or math.inf, *rivals])
    return {offer.method for offer, ms in timed if ms > HOPELESS * best_ms}


def _inherited(study: Study) -> list[tuple[Choice, float]]:
    """The best methods of a region that does the call's work alike, and their times there."""
    with contextlib.suppress(Unsupported):
        around = read_call_site(study.region)
        for sibling in study.siblings:
            movable = _movable(sibling) if sibling.was_completed else []
            if movable and around.is_like(read_call_site(sibling.region)):
                best = _first_of_each_kind(movable)[:MOST_FINALISTS]
                moved = ((offer.move_to(around), ms) for offer, ms in best if offer.move_to)
                return [(shrink_to_fit(offer, study.capability), ms) for offer, ms in moved]
    return []


def _climb(study: Study) -> Iterator[Sequence[Candidate]]:
    for _ in range(CLIMB_ROUNDS):
        if not _timed(study) or not _is_worth_climbing(study):
            return
        best, before_ms = _timed(study)[0]
        yield _candidates(near for near in best.neighbors() if fits(near, study.capability))
        if WORTH_ANOTHER_ROUND * _timed(study)[0][1] > before_ms:
            return


def _is_worth_climbing(study: Study) -> bool:
    is_far = study.share_left() >= LARGE_SHARE and study.distance() > CLOSE_TO_THE_LIMIT
    return is_far and study.speedup() * MOST_CLIMBED > 1
