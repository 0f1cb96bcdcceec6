"""A warm start from other sizes: the region's kernels get the configs that won there."""

from collections.abc import Iterator, Sequence

from kernelopt.engine.backends.inductor.proposers.configs import with_configs_from
from kernelopt.engine.backends.inductor.site import RegionTuner
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.search import warm_start


def propose(tuner: RegionTuner) -> Iterator[Sequence[Candidate]]:
    yield [each for _, won in warm_start.load(tuner) for each in with_configs_from(won.plan, tuner)]
