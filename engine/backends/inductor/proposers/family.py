"""Small kernels are searched by family: the first in full, and the rest from its result."""

from collections.abc import Iterator, Sequence

from kernelopt.engine.backends.inductor.proposers.configs import LARGE_SHARE, with_configs_from
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.search.study import Study

AS_CLOSE = 1.05  # to its limit, as the first of its family came


def propose(study: Study) -> Iterator[Sequence[Candidate]]:
    if not (precedent := study.precedent):
        return
    yield with_configs_from(precedent.plan, study)
    if study.share_left() < LARGE_SHARE and study.distance() <= AS_CLOSE * precedent.distance:
        study.settle()
