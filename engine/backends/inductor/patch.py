"""Writes winners as a replacement folder, plus the import that activates it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from pathlib import PurePosixPath

from kernelopt.engine.backends.inductor.counterparts import digest_buffers
from kernelopt.engine.backends.inductor.site import RegionWinner
from kernelopt.engine.core import codec, library_calls
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.types import Target
from kernelopt.engine.replacements import folders, kernels
from kernelopt.engine.replacements.manifest import FOLDER, Entry, RewriteEntry
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.rundir import Patch


def folder_of(capture: Capture) -> PurePosixPath:
    return PurePosixPath(capture.module_path).with_name(FOLDER)


def file_name(winner: RegionWinner) -> str:
    """Return the path of the winner's kernels within the folder. Other entries may share it."""
    return kernels.store(winner.candidate.plan).file


def entry_name(winner: RegionWinner) -> str:
    """Return a name that entries share only for the same code, launched alike, in one region."""
    region, stored = winner.site.region, kernels.store(winner.candidate.plan)
    if region.library:
        operations = library_calls.get_name(region.library)
    else:
        operations = PurePosixPath(stored.file).stem.rpartition("_")[0]
    return f"{operations[:40]}_{codec.digest([region.id, stored.file, stored.launches])[:8]}"


def build(
    checkout: Checkout,
    target: Target,
    capture: Capture,
    winners: Sequence[RegionWinner],
    rewrites: Sequence[RewriteEntry] = (),
) -> Patch:
    """Return the patch. The winners displace the target's replacements that they overlap."""
    folder = folder_of(capture)
    taken = {call for winner in winners for call in winner.site.region.calls}
    records = [
        record
        for record in folders.records_in(checkout, folder)
        if not isinstance(record, Entry)
        or not folders.belongs_to(checkout, record, target, capture.environment)
        or not any(taken & region.calls for region in folders.regions_served(record, capture))
    ]
    after, files = folders.activate(checkout, capture.module_path), dict[str, bytes]()
    for at, record in enumerate(records):
        if isinstance(record, Entry) and record.target.name == target.name:
            records[at], moved = folders.move_kernels(checkout, folder, record)
            files |= moved
    records += [replace(it, sources=(*map(after.follow_line, it.sources),)) for it in rewrites]
    for winner in winners:
        sources = tuple(map(after.follow_line, winner.site.region.sources))
        records.append(replace(_entry(winner, target, capture), sources=sources))
        files |= kernels.store(winner.candidate.plan).files
    after = folders.renew(after, folder, records, files)
    return {path: new for path, new in after.patch.items() if new != checkout.read(path)}


def _entry(winner: RegionWinner, target: Target, capture: Capture) -> Entry:
    region, stored = winner.site.region, kernels.store(winner.candidate.plan)
    # For each dynamic size, these are the values that it was verified at.
    sizes = list(zip(*(each.region.sizes for each in (winner.site, *winner.below)), strict=True))
    kin = [region, *(other for other in capture.regions if other.family == region.family)]
    call, smallest = region.library, (winner.site, *winner.below)[-1].region.library
    return Entry(
        name=entry_name(winner),
        file=stored.file,
        recipe=winner.candidate.recipe,
        description=winner.candidate.description,
        replaces=region.kernels,
        target=target,
        **Entry.verified_on(capture.environment),
        guard=region.guard,
        launches=len(region.kernels),
        sizes=tuple((min(seen), max(seen)) for seen in sizes),
        family=region.family,
        buffers=digest_buffers(region),
        left_alone=tuple(sorted({other.guard for other in kin} - {region.guard})),
        plan=stored.launches,
        library=call,
        batched=call.find_batched(smallest) if call and smallest else (),
        multiples=tuple(math.gcd(*seen) or 1 for seen in sizes),
        in_proportion=tuple(_in_proportion(sizes)),
        bodies=tuple(sorted({other.bodies for other in kin})),
    )


def _in_proportion(sizes: Sequence[tuple[int, ...]]) -> Iterator[tuple[int, int]]:
    """Pair each size that varies with the first one that it grows in step with."""
    leaders: dict[tuple[Fraction, ...], int] = {}
    for at, seen in enumerate(sizes):
        if min(seen) < max(seen):
            leader = leaders.setdefault(tuple(Fraction(size, max(seen)) for size in seen), at)
            if leader != at:
                yield leader, at
