"""Takes a region's library call over, with the kernels in `engine/compete`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from kernelopt.engine import products
from kernelopt.engine.compete import algebra, attention, convolution, layout, matmul, surroundings
from kernelopt.engine.compete.assembly import Offer
from kernelopt.engine.loops.values import Unsupported
from kernelopt.engine.plan import Candidate, Region
from kernelopt.engine.study import Study

NAME = "compete"
DTYPES = ("float32", "float16", "bfloat16")


def propose(study: Study) -> Iterator[Sequence[Candidate]]:
    found = offers(study.region, with_algebra=study.settings.algebra)
    if not study.has_gpu:  # nothing can be ranked, so the likeliest stands for them all
        found = found[:1]
    yield [Candidate(offer.plan, NAME, offer.description) for offer in found]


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
