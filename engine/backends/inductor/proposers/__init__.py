"""Sources of candidates. They only suggest: the gates decide."""

from kernelopt.engine.backends.inductor.proposers import (
    compete,
    configs,
    family,
    horizontal_fusion,
    other_sizes,
    regenerate,
    reschedule,
)
from kernelopt.engine.backends.inductor.site import RegionProposer
from kernelopt.engine.search import warm_start

# Those that write kernels come first, and the search over configs then tunes the best of them.
PROPOSERS: tuple[RegionProposer, ...] = (
    warm_start.same_site,
    reschedule.propose,
    horizontal_fusion.propose,
    family.propose,
    other_sizes.propose,
    configs.climb,
    configs.spread,
    regenerate.propose,
    configs.spread,
)

LIBRARY_PROPOSERS: tuple[RegionProposer, ...] = (warm_start.same_site, compete.propose)
