"""Small kernels are searched by family: the first in full, and the rest from its result."""

from collections.abc import Iterator, Sequence

from kernelopt.engine.backends.inductor.proposers.configs import LARGE_SHARE, with_configs_from
from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.core.plan import Candidate

AS_CLOSE = 1.05  # to its limit, as the first of its family came


def propose(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    family = tuner.site.region.family
    kin = (each for each in tuner.earlier if each.site.region.family == family)
    first = next((it for it in kin if it.was_completed and it.site.time_ms and it.ranking()), None)
    if first is None:
        return
    yield with_configs_from(first.ranking()[0][0].plan, tuner)
    is_as_close = tuner.roofline_ratio() <= AS_CLOSE * first.roofline_ratio()
    if tuner.share_left() < LARGE_SHARE and is_as_close:
        tuner.stop("it is as close to the roofline as the first of its family")
