"""Gives each of a kernel's winners a range of its own, within the time that is left."""

from collections.abc import Sequence
from dataclasses import replace

from kernelopt.engine.backends.handwritten.edits import guards
from kernelopt.engine.backends.handwritten.edits.domains import Domain
from kernelopt.engine.backends.handwritten.rows import search
from kernelopt.engine.backends.handwritten.rows.search import Widened
from kernelopt.engine.backends.handwritten.site import CaseSite, CaseWinner
from kernelopt.engine.core import codec
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.recording import Case, Edit
from kernelopt.engine.core.types import GATES_VERSION
from kernelopt.engine.processes.client import WorkerFailed

MIN_WINNER_S, MAX_WINNER_S = 5.0, 45.0


def widen_all(
    winners: Sequence[CaseWinner], tuned: Sequence[CaseSite], spare_s: float
) -> dict[CaseSite, Widened]:
    """Return each winner's edit, largest first, but for those that an equal one has taken in.

    A range stops short of each other searched shape, unless the same edit won there.
    """
    edits = {it.site: it.candidate for it in winners}
    clock, found = winners[0].site.context.clock, dict[CaseSite, Widened]()
    deadline_s = clock.elapsed_s + spare_s
    domains = {site: site.domain for site in tuned}
    for site in sorted(edits, key=lambda site: -site.case.call.nbytes):
        if any(takes_in(it, each.edit, site.case) for it, each in found.items()):
            continue
        edit = edits[site]
        equal = {it for it in edits.keys() - found.keys() if _is_equal(edits[it], edit)}
        others = [
            d for it, d in domains.items() if it not in equal and it.case.place == site.case.place
        ]
        found[site] = Widened(edit)
        if (seconds := min(MAX_WINNER_S, deadline_s - clock.elapsed_s)) >= MIN_WINNER_S:
            with ignoring("finding a range of rows", WorkerFailed, OutOfTime), clock.limit(seconds):
                found[site] = _widen_once(site, edit, [*others, *_read_domains(site)])
        domains[site] = _find_domain(site, found[site].edit)
    return found


def takes_in(site: CaseSite, edit: Edit, case: Case) -> bool:
    """Tell whether the range of an edit at `site` admits another case."""
    is_possible = edit.rows is not None and site.case.place == case.place
    return (
        is_possible
        and _find_domain(site, edit).find_rows(site.read_domain(case.launch)) is not None
    )


def _widen_once(site: CaseSite, edit: Edit, others: Sequence[Domain]) -> Widened:
    context = site.context
    site.replay(edit)  # the trial's key needs its fingerprint
    trial = site.id, site.trial_key(edit, "gates"), context.environment.machine
    key = "rows " + codec.digest([*trial, others, GATES_VERSION])
    if not (found := context.journal.recall(context.target.name, key, Widened)):
        context.clock.say(f"finding the range of rows for {site.name}")
        found = search.widen(site, edit, others)
        context.journal.note(context.target.name, key, found)
    return found


def _find_domain(site: CaseSite, edit: Edit) -> Domain:
    if not (rows := edit.rows):
        return site.domain
    return replace(site.domain, facts=rows.facts, low=rows.low, high=rows.high)


def _read_domains(site: CaseSite) -> list[Domain]:
    """Return what earlier guards of the same launch admit. Of Helion's pins, only one ever acts."""
    found, gpu = guards.find(site.case.call.path, site.source), site.context.environment.gpu
    return [it.domain for it in found if it.flag and it.is_at(site.case) and it.gpu == gpu]


def _is_equal(one: Edit, other: Edit) -> bool:
    return replace(one, grid=None).id == replace(other, grid=None).id
