"""Proposers generate candidates for a region of a compiled model. The gates then judge them."""

from kernelopt.engine.backends.inductor.proposers import (
    compete,
    configs,
    horizontal_fusion,
    regenerate,
    reschedule,
    transfer,
)
from kernelopt.engine.backends.inductor.site import RegionProposer
from kernelopt.engine.search import warm_start

# Those that write kernels come first, and the search over configs then tunes the best of them.
PROPOSERS: tuple[RegionProposer, ...] = (
    warm_start.same_site,
    transfer.same_rule,
    reschedule.propose,
    horizontal_fusion.propose,
    transfer.from_family,
    transfer.from_other_sizes,
    configs.climb,
    configs.sample,
    regenerate.propose,
    configs.sample,
)

LIBRARY_PROPOSERS: tuple[RegionProposer, ...] = (warm_start.same_site, compete.propose)
