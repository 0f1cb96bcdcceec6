"""Finds the region that an entry replaced, among those that another torch generates."""

from collections.abc import Sequence

from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Library, Region
from kernelopt.engine.replacements.manifest import Entry


def digest_buffers(region: Region) -> str:
    """Hash what a region takes and gives, which depends on the model and not on the compiler."""
    outer = (each for each in region.buffers if each.is_input or each.is_output)
    return codec.digest(sorted((it.dtype, it.numel, it.is_input, it.is_output) for it in outer))


def find_counterparts(
    entries: Sequence[Entry], sites: Sequence[RegionSite]
) -> list[RegionSite | None]:
    """Return a site for each entry, or None. They do not overlap, and the surest is given first."""
    pairs = [
        (likeness, site.weight, at, site)
        for at, entry in enumerate(entries)
        for site in sites
        if any(likeness := _compare(entry, site.region))
    ]
    found: list[RegionSite | None] = [None] * len(entries)
    taken: set[object] = set()
    for *_, at, site in sorted(pairs, key=lambda pair: pair[:2], reverse=True):
        if not found[at] and taken.isdisjoint(site.calls):
            found[at] = site
            taken.update(site.calls)
    return found


def _compare(entry: Entry, region: Region) -> tuple[bool, ...]:
    """Return the signs that they do the same work, strongest first. The gates then decide."""
    if _describe_call(entry.library) != _describe_call(region.library):
        return ()
    has_its_code = any(entry.serves(it.guard, it.sizes, it.library) for it in region.cases)
    # A new torch changes the text of most kernels, and may name or number them otherwise.
    has_its_buffers = entry.buffers == digest_buffers(region)
    has_its_names = entry.replaces == region.kernels and (has_its_buffers or not entry.buffers)
    is_kin = has_its_buffers and entry.family == region.family
    shares_words = has_its_buffers and _share_operations(entry.replaces, region.kernels)
    return has_its_code, has_its_names, is_kin, shares_words


def _share_operations(old: Sequence[str], new: Sequence[str]) -> bool:
    """Tell whether each launch's name lists all of its counterpart's operations, or the reverse."""
    words = ([set(name.partition("fused_")[2].split("_")[:-1]) for name in it] for it in (old, new))
    return len(old) == len(new) and all(a <= b or b <= a for a, b in zip(*words, strict=True))


def _describe_call(call: Library | None) -> object:
    """Leave out which pointer is which, since that follows the order of a kernel's arguments."""
    views = call and [(view.dtype, view.shape[1:], view.stride[1:]) for view in call.views]
    return call and (call.function, call.arguments, call.keywords, call.position, views)
