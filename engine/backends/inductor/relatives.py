"""A region's relatives do the same work at other sizes, as the stages of one network do.

One draft can serve them all, if its `launch` takes the sizes from its pointers.
"""

from collections.abc import Iterable, Iterator, Sequence

from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.core.plan import Region

MAX_RELATIVES = 8


def find(site: RegionSite, others: Iterable[RegionSite]) -> list[RegionSite]:
    """Return the first relatives among `others` that overlap neither the site nor each other."""
    if site.region.sizes:  # its drafts are tried at the ends of its own range instead
        return []
    form, found, taken = _describe_form(site.region), [], set(site.calls)
    for other in (it for it in others if it.region.family == site.region.family):
        if taken.isdisjoint(other.calls) and _describe_form(other.region) == form:
            found.append(other)
            taken |= other.calls
    return found[:MAX_RELATIVES]


def _describe_form(region: Region) -> object:
    """Return all that a draft may take for granted while it reads the sizes from its pointers."""
    pointers = []
    for pointer in region.pointers:
        buffer, axes = region.buffers[pointer.buffer], range(len(pointer.shape))
        order = sorted((at for at in axes if pointer.shape[at] > 1), key=pointer.stride.__getitem__)
        use = buffer.dtype, buffer.is_input, buffer.is_written, buffer.is_output
        pointers.append((pointer.buffer, pointer.offset, use, len(axes), order))
    call = region.library
    # A depthwise convolution's groups grow with its channels.
    options = call and (call.arguments, call.keywords | {"groups": None}, call.allows_tf32)
    return region.sizes, pointers, options


def describe(region: Region, relatives: Sequence[Region]) -> Iterator[str]:
    """Yield the lines of a contract that give the relatives' shapes."""
    if not relatives:
        return
    yield (
        f"The model does the same at {len(relatives)} other sizes, where a winner is tuned and "
        "verified again. So read the sizes that differ in `launch`, and make no kernel assume them:"
    )
    names: dict[str, list[str]] = {}
    for index, pointer in enumerate(region.pointers):
        shapes = [each.pointers[index].shape for each in relatives]
        if set(shapes) != {pointer.shape}:
            names.setdefault(", ".join(str(list(it)) for it in shapes), []).append(f"p{index}")
    yield from (f"{', '.join(alike)}: {shapes}" for shapes, alike in names.items())
