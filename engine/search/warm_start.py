"""A warm start begins a site's search from what won in earlier runs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kernelopt.engine.core.codec import DecodeError
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.search.site import C, S, Winner
from kernelopt.engine.search.tuner import Tuner
from kernelopt.engine.store.tuning_cache import CachedWinner, TuningCache

AS_FAST_AS_BEFORE = 0.97


def encode(winner: Winner[Any, Any]) -> CachedWinner:
    site, candidate, recipe = winner.site, winner.candidate, winner.candidate.recipe
    speedup = winner.baseline_ms / winner.time_ms if winner.time_ms else None
    payload = site.encode(candidate)
    return CachedWinner(site.id, payload, recipe.proposer, candidate.description, speedup, recipe)


def save(cache: TuningCache, winners: Iterable[Winner[Any, Any]]) -> None:
    for winner in winners:
        cache.add_winner(winner.site.cache_key, encode(winner))


def load(tuner: Tuner[S, C]) -> list[tuple[CachedWinner, C]]:
    """Return the cached winners of the site's family, at any size, latest first."""
    found = []
    for cached in tuner.context.workspace.tuning_cache.get(tuner.site.cache_key).winners:
        with ignoring("a cached winner", DecodeError):
            found.append((cached, tuner.site.decode(cached)))
    return found


def same_site(tuner: Tuner[S, C]) -> Iterator[Sequence[C]]:
    """Propose the site's own last winner, and end the search if it wins as it did then."""
    for cached, candidate in load(tuner):
        if cached.case == tuner.site.id:
            yield [candidate]
            is_as_fast = cached.speedup and tuner.speedup() >= AS_FAST_AS_BEFORE * cached.speedup
            if is_as_fast and tuner.find_winner():
                tuner.stop("its cached winner is as fast as before")
