"""Finds the range of rows in which one edit is right and does not lose.

The recorded call is replayed at other sizes. From the recorded count, the range grows by factors of
two for as long as the launch stays the same but for its sizes, and the edit is no slower. Then gate
2 runs at both ends, and at ragged counts between them.
"""

import functools
import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kernelopt.engine.backends.handwritten.edits.domains import Domain
from kernelopt.engine.backends.handwritten.rows import counts, formulas
from kernelopt.engine.backends.handwritten.site import CaseSite
from kernelopt.engine.core import edit_protocol
from kernelopt.engine.core.edit_protocol import Tried
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.recording import Edit, Launch, Resizing, RowRange
from kernelopt.engine.core.types import Verdict
from kernelopt.engine.gates import correctness, performance, static
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.pool import fresh_seed
from kernelopt.engine.search.confirm import time_undisturbed

log = logging.getLogger(__name__)

HALVINGS, DOUBLINGS = 6, 2
MIN_ROWS = 2  # Triton makes a constant of a 1, and torch ignores the stride of a single row
MAX_BYTES = 3 << 29  # of an enlarged call's arguments, of which gate 2 holds many copies
TIMED_BLOCKS = 60


@dataclass(frozen=True)
class Widened:
    edit: Edit
    ragged: Resizing | None = None  # to a count in its range, if it has one, for gate 3


def widen(site: CaseSite, edit: Edit, others: Sequence[Domain]) -> Widened:
    """Return the edit with a range that reaches into none of `others`, or else as it is."""
    runner, replay = site.context.pool.runner, site.replay(site.baseline)
    recorded = runner.ask(edit_protocol.TryResizing(replay))
    for resizing in runner.ask(edit_protocol.GuessResizings(replay)) if recorded.launches else ():
        search = _Search(site, edit, resizing, recorded)
        if search.explore():
            return search.verify(others)
    log.debug("%s does not make the same launch with another number of rows", site.case)
    return Widened(edit)


class _Search:
    def __init__(self, site: CaseSite, edit: Edit, resizing: Resizing, recorded: Tried) -> None:
        self._site, self._edit, self._resizing, self._recorded = site, edit, resizing, recorded
        self._ask, self._rows = site.context.pool.runner.ask, resizing.recorded
        self._code = site.describe_code(recorded.launches)
        self._seen = {self._rows: site.domain.facts}
        self._tried: dict[int, Sequence[Launch]] = {}
        self._sides: list[list[int]] = []  # the counts below and above, from the recorded one out

    def explore(self) -> bool:
        """Tell whether the resizing works, and note how far the launch follows the row count."""
        rows = self._rows
        # One row more or less shows a wrong guess, and stays within the canaries.
        if not all(map(self._try, [rows - 1, *[rows + 1] * self._fits_32_bits(rows + 1)])):
            return False
        fewer = [rows >> n for n in range(1, HALVINGS + 1) if rows >> n >= MIN_ROWS]
        more = [rows << n for n in range(1, DOUBLINGS + 1) if self._has_room(rows << n)]
        for near, far in ((rows - 1, fewer), (rows + 1, more)):
            reached = itertools.takewhile(self._follows, [near, *far] if far else [])
            self._sides.append([*reached][1:])
        return any(self._sides)

    def verify(self, others: Sequence[Domain]) -> Widened:
        site, rows, exact = self._site, self._rows, Widened(self._edit)
        facts = formulas.fit(self._seen) or {}
        widest = RowRange(*self._find_free(replace(site.domain, facts=facts), others), facts)
        wide = site.widen(self._edit, widest) if widest.low < widest.high else None
        if not wide or not wide.rows:
            return exact
        is_fast = functools.cache(functools.partial(self._is_fast, wide))
        is_right = functools.cache(functools.partial(self._is_right, wide))
        self._edited_code = site.describe_code(self._list_launches(wide, rows))
        clipped = ([max(widest.low, min(widest.high, n)) for n in side] for side in self._sides)
        sides = [[*itertools.takewhile(is_fast, (n for n in it if n != rows))] for it in clipped]
        while ends := [side[-1] for side in sides if side]:
            found = replace(wide.rows, low=min(rows, *ends), high=max(rows, *ends))
            ragged = [n for n in counts.choose_ragged(found, [rows, *ends]) if n != rows] or ends
            if slow := next(itertools.filterfalse(is_fast, ragged), None):
                sides[slow > rows].pop()
            elif wrong := next(itertools.filterfalse(is_right, ends), None):
                sides[wrong > rows].clear()
            # The smallest goes last, since the worker keeps its tensors.
            elif all(map(is_right, sorted(ragged, reverse=True))) and self._is_clean(
                wide, ragged[0]
            ):
                return Widened(replace(wide, rows=found), replace(self._resizing, rows=ragged[0]))
            else:
                break
        return exact

    def _find_free(self, own: Domain, others: Sequence[Domain]) -> tuple[int, int]:
        """Return the bounds within which no other guard says yes too, which would mix two edits."""
        low, high = min(self._seen), max(self._seen)
        for taken in filter(None, map(own.find_shared, others)):
            if self._rows in taken:
                return self._rows, self._rows
            low = max(low, taken.stop) if taken.start < self._rows else low
            high = min(high, taken.start - 1) if taken.start > self._rows else high
        return low, high

    def _has_room(self, rows: int) -> bool:
        nbytes = self._site.case.call.nbytes * rows // self._rows
        return nbytes <= MAX_BYTES and self._fits_32_bits(rows)

    def _fits_32_bits(self, rows: int) -> bool:
        return self._recorded.elements * rows // self._rows <= static.INT32_LIMIT

    def _try(self, rows: int) -> Sequence[Launch]:
        if rows not in self._tried:
            self._tried[rows] = ()
            with ignoring(f"calling {self._site.case} with {rows} rows", WorkerFailed):
                replay = self._replay(self._site.baseline, rows)
                self._tried[rows] = self._ask(edit_protocol.TryResizing(replay)).launches
        return self._tried[rows]

    def _follows(self, rows: int) -> bool:
        """Tell whether the same kernel is launched, with sizes that a formula gives."""
        launches = self._try(rows)
        facts = self._site.read_facts(launches)
        if facts is None or self._site.describe_code(launches) != self._code:
            log.debug("with %d rows, %s launches other code", rows, self._site.case)
            return False
        if not formulas.fit(self._seen | {rows: facts}):
            log.debug("with %d rows, no formula gives the arguments %s", rows, facts)
            return False
        self._seen[rows] = facts
        return True

    def _is_fast(self, edit: Edit, rows: int) -> bool:
        """Tell whether the edit applies as it does to the recorded call, and does not lose."""
        site, replay = self._site, self._replay(edit, rows)
        with ignoring(f"timing {site.case} with {rows} rows", WorkerFailed):
            launches = self._list_launches(edit, rows) if self._try(rows) else ()
            is_same = site.describe_code(launches) == self._edited_code
            if not is_same or not site.took_effect(edit, launches):
                log.debug("with %d rows, %s does not launch the same edit", rows, site.case)
                return False
            return time_resized(site, replay)
        return False

    def _is_right(self, edit: Edit, rows: int) -> bool:
        with ignoring(f"examining {self._site.case} with {rows} rows", WorkerFailed):
            request = edit_protocol.ExamineEdit(self._replay(edit, rows), fresh_seed(), True)
            verdict = correctness.judge(self._ask(request), generated=False)
            log.debug("with %d rows, gate 2 %s: %s", rows, verdict.status, verdict.reason)
            return verdict.passed
        return False

    def _is_clean(self, edit: Edit, rows: int) -> bool:
        """Tell whether compute-sanitizer sees no stray read, which a ragged count would show."""
        context, passed = self._site.context, Verdict("correctness", "passed", "")
        request = edit_protocol.SanitizeEdit(self._replay(edit, rows))
        return not context.has_gpu or context.pool.sanitizer.confirm(passed, request).passed

    def _list_launches(self, edit: Edit, rows: int) -> Sequence[Launch]:
        return self._ask(edit_protocol.ListLaunches(self._replay(edit, rows)))

    def _replay(self, edit: Edit, rows: int) -> edit_protocol.Replay:
        return replace(self._site.replay(edit), resizing=replace(self._resizing, rows=rows))


def time_resized(site: CaseSite, replay: edit_protocol.Replay) -> bool:
    """Tell whether the edited function, guard included, is no slower than it was."""
    ask = site.context.pool.runner.ask
    timings = time_undisturbed(
        lambda attempt: ask(edit_protocol.TimeEdit(replay, fresh_seed(), attempt, TIMED_BLOCKS))
    )
    for case in map(performance.summarize, timings.cases):
        log.debug("%s is %.3fx as fast, at least %.3fx", case.case, case.speedup, case.speedup_low)
    return performance.is_no_slower(timings)
