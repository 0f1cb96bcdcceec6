"""Takes a region's library call over, with the kernels in `engine/compete`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from kernelopt.engine import products
from kernelopt.engine.compete import algebra, attention, convolution, layout, matmul, surroundings
from kernelopt.engine.compete.assembly import Offer
from kernelopt.engine.loops.values import Unsupported
from kernelopt.engine.plan import Candidate, Region
from kernelopt.engine.propose.configs import LARGE_SHARE
from kernelopt.engine.study import Study

NAME = "compete"
DTYPES = ("float32", "float16", "bfloat16")
# Times the baseline's. A kind's other configs, and a climb, make up for less than this.
HOPELESS, MOST_CLIMBED = 2.5, 1.3
CLOSE_TO_THE_LIMIT = 1.25
CLIMB_ROUNDS = 3
WORTH_ANOTHER_ROUND = 1.03


def propose(study: Study) -> Iterator[Sequence[Candidate]]:
    """The likeliest of each kind, the rest of those that could win, and a climb from the best."""
    found = offers(study.region, with_algebra=study.settings.algebra)
    made: dict[str, Offer] = {}

    def candidates(some: Iterable[Offer]) -> list[Candidate]:
        pairs = [(Candidate(offer.plan, NAME, offer.description), offer) for offer in some]
        made.update((candidate.id, offer) for candidate, offer in pairs)
        return [candidate for candidate, _ in pairs]

    def timed() -> list[tuple[Offer, float]]:
        return [(made[each.id], ms) for each, ms in study.ranking() if each.id in made]

    if not study.has_gpu:  # nothing can be ranked, so the likeliest stands for them all
        yield candidates(found[:1])
        return
    likeliest: dict[str, Offer] = {}
    for offer in found:
        likeliest.setdefault(offer.kind, offer)
    yield candidates(likeliest.values())
    hopeless = {offer.kind for offer, ms in timed() if study.saving_ms(ms / HOPELESS) < 0}
    yield candidates(offer for offer in found if offer.kind not in hopeless)
    for _ in range(CLIMB_ROUNDS):
        if not timed() or not _is_worth_climbing(study):
            return
        best, before_ms = timed()[0]
        yield candidates(best.neighbours())
        if WORTH_ANOTHER_ROUND * timed()[0][1] > before_ms:
            return


def _is_worth_climbing(study: Study) -> bool:
    is_far = study.share_left() >= LARGE_SHARE and study.distance() > CLOSE_TO_THE_LIMIT
    return is_far and study.speedup() * MOST_CLIMBED > 1


def offers(region: Region, *, with_algebra: bool = True) -> list[Offer]:
    """Likeliest first."""
    library = region.library
    if not library or library.result.dtype not in DTYPES or region.sizes:
        return []
    found = _supported(lambda: algebra.offers(region)) if with_algebra else []
    if library.function == "convolution":
        kinds = [convolution.offers, layout.offers]
    else:
        kinds = [attention.offers if products.is_attention(library) else matmul.offers]
    with contextlib.suppress(Unsupported):
        around = surroundings.read(region)
        for kind in kinds:
            found += _supported(functools.partial(kind, around))
    return found


def _supported(make: Callable[[], Iterator[Offer]]) -> list[Offer]:
    try:
        return list(make())
    except Unsupported:
        return []
