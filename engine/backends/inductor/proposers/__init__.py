"""Sources of candidates. They only suggest: the gates decide."""

from kernelopt.engine.backends.inductor.proposers import (
    compete,
    configs,
    family,
    horizontal_fusion,
    regenerate,
    remembered,
    reschedule,
)
from kernelopt.engine.search.study import Proposer

# Those that write kernels come first, and the search over configs then tunes the best of them.
PROPOSERS: tuple[Proposer, ...] = (
    remembered.same_region,
    reschedule.propose,
    horizontal_fusion.propose,
    family.propose,
    remembered.other_sizes,
    configs.climb,
    configs.spread,
    regenerate.propose,
    configs.spread,
)

LIBRARY_PROPOSERS: tuple[Proposer, ...] = (remembered.same_region, compete.propose)
