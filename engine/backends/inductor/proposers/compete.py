"""Competes with a region's library call, with the kernels in `codegen.library`."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from kernelopt.engine.backends.inductor import launch_costs
from kernelopt.engine.backends.inductor.proposers.configs import LARGE_SHARE
from kernelopt.engine.backends.inductor.proposers.recipes import describe
from kernelopt.engine.backends.inductor.proposers.transfer import does_as_well, list_family
from kernelopt.engine.backends.inductor.site import RegionSite, RegionTuner
from kernelopt.engine.codegen.ir import Unsupported
from kernelopt.engine.codegen.library.call_site import read_call_site
from kernelopt.engine.codegen.library.choice import Choice
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.core.types import Recipe
from kernelopt.engine.search.local_search import hill_climb
from kernelopt.engine.search.tuner import MAX_FINALISTS

NAME = "compete"
MAX_CLIMB_SLOWDOWN = 1.3  # against the library, that a climb can make up for
CLOSE_TO_ROOFLINE = 1.25
CLIMB_ROUNDS = 3
MIN_GAIN = 1.03  # of one round of the climb
MAX_SIBLING_RATIO = 1.15  # within it, another region's best tiles are taken to be the best here

Timed = list[tuple[Choice, float]]


@dataclass(frozen=True)
class LibraryCandidate(Candidate):
    choice: Choice = field(compare=False)


def propose(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    """Try each method's first config, then all of those that could win, and climb from the best."""
    region, context = tuner.site.region, tuner.context
    found = find_choices(region, context.capability, algebra=context.settings.algebra)
    superseded = {choice.supersedes for choice in found}
    found = _suit_host(tuner.site, [choice for choice in found if choice.rule not in superseded])
    if not tuner.has_gpu:
        yield _make_candidates(found)
        return
    found = [choice for choice in found if _could_win(tuner.site, choice)]
    if not found:
        return
    firsts = [choice for choice, _ in _take_firsts([(each, 0.0) for each in found])]
    methods = {choice.method for choice in found}
    if inherited := _inherit(tuner, methods):
        untiled = [choice for choice in found if not choice.move_to]
        yield _make_candidates([*untiled, *(choice for choice, _ in inherited)])
        ratios = [ms / inherited[0][1] for choice, ms in _rank(tuner) if choice.move_to]
        if ratios and 1 / MAX_SIBLING_RATIO < ratios[0] < MAX_SIBLING_RATIO:
            return
    elif first := _find_first_of_kind(tuner, methods):
        yield _make_candidates([*_copy_config(first, found, context.capability), *firsts])
        if tuner.speedup() > MIN_GAIN and does_as_well(tuner, first):
            return
    yield _make_candidates(firsts)
    hopeless = _find_hopeless(tuner)
    yield _make_candidates(choice for choice in found if choice.method not in hopeless)
    is_promising = partial(_is_worth_climbing, tuner)
    if is_promising():
        for best in hill_climb(partial(_find_best, tuner), CLIMB_ROUNDS, MIN_GAIN, is_promising):
            yield _make_candidates(c for c in best.neighbors() if c.fits(context.capability))


def _suit_host(site: RegionSite, found: list[Choice]) -> list[Choice]:
    """Of a rule's choices with and without one more launch, keep those that could be its best."""
    host_ms = site.estimate_launch_ms(site.baseline)
    if not host_ms:
        return [choice for choice in found if not choice.spares_a_launch]
    if host_ms < (site.region.time_ms or 0.0):
        return found
    sparing = {choice.rule for choice in found if choice.spares_a_launch}
    return [choice for choice in found if choice.spares_a_launch or choice.rule not in sparing]


def _could_win(site: RegionSite, choice: Choice) -> bool:
    least_ms = choice.min_ms + launch_costs.for_plan_ms(site.capture, site.region, choice.plan)
    return least_ms < (site.time_ms or math.inf)


def _make_candidates(choices: Iterable[Choice]) -> list[Candidate]:
    made = [(c, Recipe(NAME, c.rule, {**c.parameters, "configs": [c.config]})) for c in choices]
    return [LibraryCandidate(c.plan, recipe, describe(recipe), c) for c, recipe in made]


def _rank(tuner: RegionTuner) -> Timed:
    return [(each.choice, ms) for each, ms in tuner.ranking() if isinstance(each, LibraryCandidate)]


def _find_best(tuner: RegionTuner) -> tuple[Choice, float] | None:
    return next(iter(_rank(tuner)), None)


def _take_firsts(timed: Timed) -> Timed:
    """Return the first choice of each method."""
    firsts: dict[str, tuple[Choice, float]] = {}
    for choice, ms in timed:
        firsts.setdefault(choice.method, (choice, ms))
    return list(firsts.values())


def _find_hopeless(tuner: RegionTuner) -> set[str]:
    """Return the methods that get no more trials. With little to gain, that is all but the best."""
    timed = _take_firsts(_rank(tuner))
    rivals = [ms for choice, ms in timed if choice.plan.scheme != "algebra"]
    best_ms = min([tuner.baseline_ms() or math.inf, *rivals])
    behind = {choice.method for choice, ms in timed if ms > choice.max_slowdown * best_ms}
    if tuner.share_left() < LARGE_SHARE:
        is_close = tuner.speedup() * MAX_CLIMB_SLOWDOWN > 1
        return behind | {choice.method for choice, _ in (timed[1:] if is_close else timed)}
    return behind


def _inherit(tuner: RegionTuner, offered: Collection[str]) -> Timed:
    """Return the best choices of a similar region around the same call, with their times there.

    A method that no rule offers here is left out, since a refresh could not rebuild it.
    """
    with ignoring(f"a warm start of {tuner.site.name} from another region", Unsupported):
        site, capability = read_call_site(tuner.site.region), tuner.context.capability
        for sibling in (it for it in tuner.earlier if it.site.shares_library_call(tuner.site)):
            tiled = [(c, ms) for c, ms in _rank(sibling) if c.move_to and sibling.was_completed]
            if tiled and site.is_like(read_call_site(sibling.site.region)):
                best = _take_firsts(tiled)[:MAX_FINALISTS]
                moved = ((choice.move_to(site), ms) for choice, ms in best if choice.move_to)
                fitted = ((choice.shrink_to_fit(capability), ms) for choice, ms in moved)
                return [(choice, ms) for choice, ms in fitted if choice.method in offered]
    return []


def _find_first_of_kind(tuner: RegionTuner, offered: Collection[str]) -> RegionTuner | None:
    """Return an earlier search whose best method is offered here. A family spans all windows."""
    bests = ((other, _find_best(other)) for other in list_family(tuner))
    return next((other for other, best in bests if best and best[0].method in offered), None)


def _copy_config(other: RegionTuner, found: Sequence[Choice], capability: int) -> Iterator[Choice]:
    """Yield this region's choice of the method and config that were best at another size."""
    with ignoring(f"a warm start from {other.site.name}", Unsupported):
        for best, _ in _rank(other)[:1]:
            own = next((choice for choice in found if choice.method == best.method), None)
            if own and own.configure:
                yield own.configure(best.config).shrink_to_fit(capability)


def _is_worth_climbing(tuner: RegionTuner) -> bool:
    is_far = tuner.share_left() >= LARGE_SHARE and tuner.roofline_ratio() > CLOSE_TO_ROOFLINE
    return is_far and tuner.speedup() * MAX_CLIMB_SLOWDOWN > 1
