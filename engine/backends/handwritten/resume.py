"""Starts a journal afresh once a file has changed that the recorded kernels depend on."""

from collections.abc import Iterator, Sequence

from kernelopt.engine.backends.handwritten.edits import dependencies
from kernelopt.engine.backends.handwritten.edits.imports import Reference
from kernelopt.engine.core.recording import Call
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal, Started

_KEY = "", "kernel dependencies"  # the memo belongs to no one target


def begin(journal: Journal, sources: str, checkout: Checkout, calls: Sequence[Call]) -> None:
    """Begin the journal as `Journal.begin` does, and also check the kernels' dependencies.

    The files are noted beside `sources` and not in it, so that a journal that names none still
    keeps its screenings.
    """
    journal.begin(sources)
    noted = journal.recall(*_KEY, dict[str, str]) or {}
    if any(checkout.hash_file(path) != known for path, known in noted.items()):
        journal.append(Started(sources))
        noted = {}
    paths = dependencies.find_closure(checkout.read, _roots(calls))
    if added := {path: checkout.hash_file(path) for path in sorted(paths.keys() - noted.keys())}:
        journal.note(*_KEY, noted | added)


def _roots(calls: Sequence[Call]) -> Iterator[Reference]:
    for call in calls:
        yield call.path, tuple(call.function.split("."))
        for launch in call.launches:
            passed = launch.site.jit_functions if launch.site else ()
            yield from ((path, (name,)) for path, name in ((launch.path, launch.kernel), *passed))
