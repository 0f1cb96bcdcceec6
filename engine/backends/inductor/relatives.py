"""A region's relatives do the same work at other sizes, as the stages of one network do.

One draft can serve them all, if its `launch` takes the sizes from its pointers.
"""

from collections.abc import Iterable, Iterator, Sequence

from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Region

MAX_RELATIVES = 8


def group(sites: Iterable[RegionSite]) -> list[list[RegionSite]]:
    """Return the first site of each form, with the first of its relatives that do not overlap."""
    groups: dict[str, list[RegionSite]] = {}
    for site in sites:
        # A region with dynamic sizes has none. Its drafts serve its own range instead.
        form = site.id if site.region.sizes else codec.digest(_describe_form(site.region))
        alike = groups.setdefault(form, [])
        if len(alike) <= MAX_RELATIVES and all(site.calls.isdisjoint(it.calls) for it in alike):
            alike.append(site)
    return list(groups.values())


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
    return region.family, pointers, options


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
    yield (
        "For that, `launch` may use a pointer's `.shape[i]`, `.stride(i)` and `.numel()`, and "
        "`min`, `max` and `next_power_of_2` of numbers that it has assigned."
    )
