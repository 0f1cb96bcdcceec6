"""Reads the replacement folders of a checkout, and takes entries out of them."""

import logging
import re
import symtable
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Candidate, Region
from kernelopt.engine.core.types import Environment, Recipe, Target
from kernelopt.engine.replacements import manifest
from kernelopt.engine.replacements.activation import is_activated, remove_activation
from kernelopt.engine.replacements.manifest import FOLDER, Entry
from kernelopt.engine.store.checkout import Checkout, walk_source_folders
from kernelopt.engine.store.rundir import Patch

log = logging.getLogger(__name__)

_KERNEL_HEADER = re.compile(r'\A# flake8: noqa\r?\n"""[^"]*"""\s*')


def find(checkout: Checkout) -> list[PurePosixPath]:
    """Find the replacement folders on disk."""
    walked = walk_source_folders(checkout.root)
    return [folder for folder, files in walked if folder.name == FOLDER and manifest.FILE in files]


def entries_in(checkout: Checkout, folder: PurePosixPath) -> tuple[Entry, ...]:
    path = str(folder / manifest.FILE)
    content = checkout.read(path)
    return () if content is None else manifest.parse(content, path)


def readable_entries_in(checkout: Checkout, folder: PurePosixPath) -> tuple[Entry, ...]:
    """Return a folder's entries, or none. A broken manifest fails only the targets that use it."""
    with ignoring(f"reading {folder}", BadInput):
        return entries_in(checkout, folder)
    return ()


def candidate_of(checkout: Checkout, folder: PurePosixPath, entry: Entry) -> Candidate | None:
    """Return the entry as a candidate, or None if its file is missing."""
    content = checkout.read(str(folder / entry.file))
    if content is None:
        return None
    source = _KERNEL_HEADER.sub("", content.decode(errors="replace"))
    plan = entry.plan.with_source(source)
    return Candidate(plan, Recipe("manifest"), entry.description)


def regions_served(entry: Entry, capture: Capture) -> list[Region]:
    """Return the regions that the entry replaces, each at the largest size that it holds for."""
    here = capture.environment
    # Without a GPU nothing is timed, and a kernel's guard alone says whether the entry serves it.
    runs_here = entry.is_for_versions(here) and (not here.gpu or entry.is_for_gpu(here))
    regions = capture.with_library_regions().regions if runs_here else ()
    served = (
        [each for each in region.cases if entry.serves(each.guard, each.sizes, each.library)]
        for region in regions
    )
    return [cases[0] for cases in served if cases]


def is_gone(target: Target, read: Callable[[str], bytes | None]) -> bool:
    """Tell, without running anything, whether a target's file or factory is certainly gone."""
    try:
        if (source := read(target.path)) is None:
            return True
        names = symtable.symtable(source, target.path, "exec").get_symbols()  # type: ignore[arg-type]
    except (BadInput, SyntaxError, ValueError) as error:
        log.debug("cannot tell whether %s is gone: %s", target.name, error)
        return False
    bound = {name.get_name() for name in names if name.is_local() or name.is_declared_global()}
    may_bind_more = "__getattr__" in bound or re.search(rb"import\s*\*|globals\(\)", source)
    return not (target.commands or may_bind_more or (target.factory or "get_inputs") in bound)


def belongs_to(checkout: Checkout, entry: Entry, target: Target, here: Environment) -> bool:
    """Tell whether the entry is this target's, under its present name or one that is gone."""
    is_its_own = entry.target.name == target.name or is_gone(entry.target, checkout.read)
    return is_its_own and entry.gpu == here.gpu


def set_entries(checkout: Checkout, folder: PurePosixPath, entries: Sequence[Entry]) -> Patch:
    """Return a patch that leaves the folder with these entries, and only their files."""
    before = entries_in(checkout, folder)
    if before == tuple(entries):
        return {}
    unused = {entry.file for entry in before} - {entry.file for entry in entries}
    patch: dict[str, bytes | None] = {str(folder / name): None for name in unused}
    return patch | {str(folder / manifest.FILE): manifest.render(tuple(entries))}


def remove_folder(checkout: Checkout, folder: PurePosixPath) -> Patch:
    """Return a patch that removes an empty folder, and the lines that activate it."""
    parts = (f"runtime/{file.name}" for file in (checkout.root / folder).glob("runtime/*.py"))
    names = (manifest.FILE, "runtime.py", "__init__.py", *parts)
    lines = {
        path: remove_activation(source)
        for path, source in find_activators(checkout, folder).items()
    }
    return {**dict.fromkeys(str(folder / name) for name in names), **lines}


def find_activators(checkout: Checkout, folder: PurePosixPath) -> dict[str, bytes]:
    """Find the modules that activate a folder, with their source."""
    files = sorted((checkout.root / folder.parent).glob("*.py"))
    paths = [str(folder.parent / file.name) for file in files if not file.is_symlink()]
    sources = {path: checkout.read(path) or b"" for path in paths}
    return {path: source for path, source in sources.items() if is_activated(source)}
