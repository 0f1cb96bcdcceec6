"""Applies a folder's rewrites to one graph."""

from collections.abc import Sequence

from torch.fx import GraphModule

from ..gpus import is_for_gpu, other_gpu
from ..ledger import Ledger
from ..targets import Entry
from .find import find_matches
from .match import Match
from .nodes import value_of
from .shapes import read_number, to_expression
from .splice import Splicer
from .writes import Writes


def rewrite(
    ledger: Ledger, entries: Sequence[Entry], module: GraphModule
) -> dict[str, str]:
    """Rewrite the graph in place. Return the entry's name for each replaced node's."""
    writes = Writes(module.graph)
    matches = find_matches(writes, sorted({entry["rule"] for entry in entries}))
    splicer, applied = Splicer(module.graph, writes), {}
    for match in sorted(matches, key=lambda match: writes.order[match.output]):
        if not (entry := _choose(ledger, entries, match)):
            continue
        with ledger.containing_errors([entry]):
            [form] = (form for form in match.forms if form.name == entry["form"])
            if has_stand_in := bool(entry.get("stand_in")):
                from .stand_ins import with_stand_in

                form = with_stand_in(form, ledger, entry)
            if splicer.splice(match, form):
                applied[match.output.name] = entry["name"]
                ledger.place(entry)
                if not has_stand_in:  # which counts its own launches
                    ledger.hits[entry["name"]] += 1
    if applied:
        module.recompile()
    return applied


def _choose(ledger: Ledger, entries: Sequence[Entry], match: Match) -> Entry | None:
    """Return the entry that was verified for the match, if there is one."""
    guard, device = match.guard, value_of(match.output).device
    if not (kin := [entry for entry in entries if entry["guard"] == guard]):
        return None
    if not (ours := [entry for entry in kin if is_for_gpu(entry, device)]):
        ledger.miss(other_gpu(kin[0]), kin[:1])
        return None
    sizes = [read_number(size) for size in match.sizes]
    # One dynamic graph serves all sizes. To guard it on a range would recompile it, up
    # to Dynamo's limit, and a form computes the same at every size.
    dynamic = [not isinstance(to_expression(size), int) for size in match.sizes]
    for are_free in ([False] * len(sizes), dynamic):
        for entry in ours:
            axes = zip(sizes, entry["sizes"], are_free, strict=True)
            if all(lo <= n <= hi or (free and lo < hi) for n, (lo, hi), free in axes):
                return entry
    if not any(sizes in entry["left_alone"] for entry in ours):
        ledger.miss("verified for other shapes", ours)
    return None
