"""Finds the windows of a wrapper that a folder's entries were verified for."""

from collections.abc import Sequence
from typing import Any

from .gpus import is_for_gpu, other_gpu
from .ledger import Ledger, is_set
from .plans import load_plan
from .sites import Plan, make_site, redirect
from .targets import Entry
from .text import CALL, bodies_in, in_order
from .windows import Window
from .wrapper import Wrapper

OTHER_GUARD = "verified for other shapes, dtypes or another GPU"


def edit(
    ledger: Ledger,
    usable: Sequence[Entry],
    source: str,
    lines: list[str],
    scope: dict[str, Any],
) -> None:
    if "CppWrapperCodeCache" in source:
        ledger.miss("bypassed: cpp_wrapper launches kernels from C++", usable)
        return
    if "def call(" not in source or not (entries := _mentioned_in(source, usable)):
        return
    if not _could_fit(entries, source):
        ledger.miss(OTHER_GUARD, entries)
        return
    wrapper, longest = Wrapper(source), max(entry["launches"] for entry in entries)
    competes = any(entry.get("library") for entry in entries)
    for window in wrapper.windows(longest, int(competes)):
        if not (kin := [it for it in entries if it["family"] == window.family]):
            continue
        span = slice(window.first - 1, window.last)
        if lines[span] != wrapper.lines[span]:
            exact = [entry for entry in kin if entry["guard"] == window.guard]
            ledger.note("overlapped by another replacement", exact)
        elif plans := _load(ledger, _match(ledger, window, kin, usable), window):
            site = f"_kernelopt_site_{window.last}"
            scope[site] = make_site(ledger, window, plans)
            redirect(window, site, lines, scope)


def _mentioned_in(source: str, entries: Sequence[Entry]) -> list[Entry]:
    """Prefilter by the kernels' names, so that other wrappers need not be parsed."""
    called = in_order(CALL.findall(source))
    return [entry for entry in entries if in_order(entry["replaces"]) in called]


def _could_fit(entries: Sequence[Entry], source: str) -> bool:
    """Prefilter by their text too, since most models have kernels of the same names."""
    if is_set("STRICT"):
        return True  # only a miss that is certain may raise
    here = bodies_in(source)
    seen = (bodies for entry in entries for bodies in entry.get("bodies") or [[]])
    return any(map(here.issuperset, seen))


def _match(
    ledger: Ledger, window: Window, kin: list[Entry], usable: Sequence[Entry]
) -> list[Entry]:
    """Return the entries of the window's family that were verified for it."""
    device = window.launches[0].kernel.device
    for entry in kin:
        if not is_for_gpu(entry, device):
            ledger.note(other_gpu(entry), [entry])
    if not any(is_for_gpu(entry, device) for entry in usable):
        ledger.miss(other_gpu(kin[0]), kin[:1])
    kin = [entry for entry in kin if is_for_gpu(entry, device)]
    exact = [entry for entry in kin if entry["guard"] == window.guard]
    if kin and not exact and not any(window.guard in it["left_alone"] for it in kin):
        ledger.miss(OTHER_GUARD, kin)
    return exact


def _load(ledger: Ledger, entries: Sequence[Entry], window: Window) -> list[Plan]:
    """Compile each entry, once for a device. One that fails leaves the others on."""
    device, plans = window.launches[0].kernel.device, []
    for entry in entries:
        with ledger.containing_errors([entry]):
            loaded = entry.setdefault("loaded", {})
            if device not in loaded:
                file = ledger.folder / entry["file"]
                loaded[device] = load_plan(entry["plan"], file, device)
                ledger.place(entry)
            plans.append((entry, loaded[device]))
    return plans
