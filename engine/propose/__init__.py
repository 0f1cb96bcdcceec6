"""Sources of candidates. They only suggest: the gates decide."""

from kernelopt.engine.propose import (
    abreast,
    compete,
    configs,
    family,
    regenerate,
    remembered,
    reschedule,
)
from kernelopt.engine.study import Proposer

# Those that write kernels come first, and the search over configs then tunes the best of them.
PROPOSERS: tuple[Proposer, ...] = (
    remembered.same_region,
    reschedule.propose,
    abreast.propose,
    family.propose,
    remembered.other_sizes,
    configs.climb,
    configs.spread,
    regenerate.propose,
    configs.spread,
)

LIBRARY_PROPOSERS: tuple[Proposer, ...] = (remembered.same_region, compete.propose)
