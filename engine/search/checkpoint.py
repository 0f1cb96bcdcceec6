"""Keeps the rules' winners in the journal, so that the agents resume from the same ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Region
from kernelopt.engine.core.recording import Case
from kernelopt.engine.search import warm_start
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.scheduler import Coverage
from kernelopt.engine.search.site import S, Winner
from kernelopt.engine.store.tuning_cache import CachedWinner


@dataclass(frozen=True)
class Checkpoint:
    winners: tuple[CachedWinner, ...]
    left_out: tuple[str, ...] = ()
    saving_ms: float = 0.0


def save(
    evaluator: Evaluator, key: str, winners: Sequence[Winner[S, Any]], coverage: Coverage
) -> None:
    encoded, saving_ms = map(warm_start.encode, winners), sum(it.saving_ms for it in winners)
    saved = Checkpoint(tuple(encoded), tuple(coverage.left_out), saving_ms)
    evaluator.context.journal.note(evaluator.context.target.name, key, saved)


def load(
    evaluator: Evaluator, key: str, sites: Mapping[str, S], coverage: Coverage
) -> list[Winner[S, Any]] | None:
    """Return the saved winners, if any were saved. Gates 1 and 2 are mostly in the journal."""
    journal, target = evaluator.context.journal, evaluator.context.target.name
    saved = journal.recall(target, key, Checkpoint)
    if key == "checkpoint" and (start := journal.recall(target, "start", dict[str, Any])):
        saved = _migrate(start)
    if saved is None:
        return None
    coverage.left_out[:] = saved.left_out
    known = ((sites[each.case], each) for each in saved.winners if each.case in sites)
    return [it for site, each in known if (it := evaluator.prove(site, site.decode(each)))]


def _migrate(start: dict[str, Any]) -> Checkpoint:
    """Read a "start" memo, in which the first release kept each kind of winner whole."""
    winners = []
    for winner in start["winners"]:
        if "region" in winner:
            site_id, candidate = codec.decode(Region, winner["region"]).id, winner["candidate"]
            payload = candidate["plan"]
        else:
            case, candidate = codec.decode(Case, winner["case"]), winner["edit"]
            site_id = case.id
            payload = candidate["settings"] if case.launch.kind == "helion" else candidate
        origin = candidate["proposer"], candidate["description"]
        winners.append(CachedWinner(site_id, payload, *origin))
    return Checkpoint(tuple(winners), tuple(start.get("left_out", ())))
