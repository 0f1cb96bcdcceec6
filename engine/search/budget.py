"""How a run's time is divided: among its targets, their stages, and their sites."""

import math
from collections.abc import Sequence

MIN_TARGET_S = 120.0  # with many targets, it is better to finish some than to start them all
# These are multiples of the time that a model's rewrites took to pass gates 3 and 4.
KERNELS_CONFIRM = 0.8  # for its kernels to pass them, with the rewritten graph in the cache
MIN_KERNEL_STAGE = 1.5  # with less left, a search of its kernels could not be confirmed
FULL_KERNEL_STAGE = 3.0  # to capture again, search and confirm
COMPARISON_SHARE = 0.4  # at most; its compiles fill the cache that the search then reads
MAX_CONFIRM_SHARE = 0.6
BISECTION_SHARE = 0.1
GATE_2_SHARE = 0.3  # at most
MIN_PROOF_S = 5.0
CONFIRM_S_PER_WINNER = 1.0  # to write its files, and to compile and load them
MIN_SITE_S = 10.0
FIRST_CHOICES_SHARE = 0.75
# With agents, the rules get this much. A paused run is resumed with a new budget.
RULES_SHARE, RULES_SHARE_BEFORE_A_PAUSE = 0.5, 0.85
GRAPH_AGENTS_SHARE = 0.5  # at most, of the search's time and of the tokens; the kernels come next
RELATIVES_SHARE = 0.25  # of the agents' time, to tune their winners for the model's other sizes
AGENTS_SCREEN_SHARE = 0.6  # the rest is for gate 2
AGENTS_PROOF_SHARE = 0.3  # of what is left after them, to try their winners at smaller sizes


def for_target(left_s: float, waiting: int) -> float:
    return max(MIN_TARGET_S, left_s / max(1, waiting))


def for_search(left_s: float, confirm_s: float) -> float:
    """Return the time for the rules and the agents, if gates 3 and 4 need `confirm_s`."""
    return left_s - min(confirm_s, MAX_CONFIRM_SHARE * left_s)


def for_gate_2(search_s: float, proofs_s: Sequence[float], unproven: int) -> float:
    """Return what to hold back for that many sites and the next, by the proofs made so far."""
    each_s = max(MIN_PROOF_S, *proofs_s) if proofs_s else math.inf
    return min(GATE_2_SHARE * search_s, (unproven + 1) * each_s)


def for_site(available_s: float, savings: Sequence[float], *, has_fallbacks: bool) -> float:
    """Return the time for the first of the waiting sites, by the share that it may save.

    Some is kept back if other sites may take the place of those that disappoint.
    """
    share = (savings[0] or 1.0) / sum(each or 1.0 for each in savings)
    share *= FIRST_CHOICES_SHARE if has_fallbacks else 1.0
    return min(available_s, max(MIN_SITE_S, share * available_s))
