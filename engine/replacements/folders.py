"""Reads the replacement folders of a checkout, and changes what they hold."""

import logging
import re
import symtable
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Candidate, Region
from kernelopt.engine.core.types import Environment, Recipe, Target
from kernelopt.engine.gates import allowlist
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.replacements import (
    activation,
    format_1,
    kernels,
    packaging,
    scaffold,
    target_files,
)
from kernelopt.engine.replacements.format_1 import MANIFEST
from kernelopt.engine.replacements.imports import Reader
from kernelopt.engine.replacements.manifest import (
    FOLDER,
    KERNELS,
    AnyEntry,
    Entry,
    Record,
    RewriteEntry,
)
from kernelopt.engine.replacements.target_files import TARGETS
from kernelopt.engine.store.checkout import Checkout, walk_source_folders
from kernelopt.engine.store.rundir import Patch

log = logging.getLogger(__name__)

_DATA_FILE = re.compile(rf"(^|/){FOLDER}/({re.escape(MANIFEST)}|{TARGETS}/[^/]+\.json)\Z")


def find(checkout: Checkout) -> list[PurePosixPath]:
    """Find the replacement folders on disk."""
    walked = (folder for folder, _ in walk_source_folders(checkout.root))
    return [folder for folder in walked if folder.name == FOLDER and has_data(checkout, folder)]


def is_data_file(path: str) -> bool:
    """Tell whether this path in a checkout is a folder's list of records, in either format."""
    return bool(_DATA_FILE.search(path))


def parse(content: bytes, path: str) -> tuple[Record, ...]:
    if PurePosixPath(path).parent.name == TARGETS:
        return target_files.parse(content, path)
    return format_1.parse(content, path)


def has_data(checkout: Checkout, folder: PurePosixPath) -> bool:
    return bool(_list_data(checkout, folder))


def records_in(checkout: Checkout, folder: PurePosixPath) -> tuple[Record, ...]:
    """Return the records of every section, in the order in which the runtime tries them."""
    return tuple(record for held in _read_data(checkout, folder).values() for record in held)


def entries_in(checkout: Checkout, folder: PurePosixPath) -> tuple[Entry, ...]:
    return tuple(record for record in records_in(checkout, folder) if isinstance(record, Entry))


def rewrites_in(checkout: Checkout, folder: PurePosixPath) -> tuple[RewriteEntry, ...]:
    return tuple(it for it in records_in(checkout, folder) if isinstance(it, RewriteEntry))


def all_entries_in(checkout: Checkout, folder: PurePosixPath) -> tuple[AnyEntry, ...]:
    return (*rewrites_in(checkout, folder), *entries_in(checkout, folder))


def readable_entries_in(checkout: Checkout, folder: PurePosixPath) -> tuple[AnyEntry, ...]:
    """Return a folder's entries, or none. A broken folder fails only the targets that use it."""
    with ignoring(f"reading {folder}", BadInput):
        return all_entries_in(checkout, folder)
    return ()


def candidate_of(checkout: Checkout, folder: PurePosixPath, entry: Entry) -> Candidate | None:
    """Return the entry as a candidate, or None if one of its files is missing."""
    if (plan := kernels.read_plan(entry, _reader(checkout, folder))) is None:
        return None
    return Candidate(plan, entry.recipe or Recipe("manifest"), entry.description)


def find_missing_kernels(checkout: Checkout, folder: PurePosixPath, entry: AnyEntry) -> list[str]:
    read = _reader(checkout, folder)
    needed = {entry.file, *kernels.list_needed(entry, read)}
    return sorted(path for path in needed if read(path) is None)


def find_missing_runtime(
    checkout: Checkout, folder: PurePosixPath, records: Sequence[Record]
) -> list[str]:
    read = _reader(checkout, folder)
    needed = scaffold.list_needed(records, read) if read(MANIFEST) is None else {scaffold.LOADER}
    return sorted(path for path in needed if read(path) is None)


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


def belongs_to(checkout: Checkout, entry: Record, target: Target, here: Environment) -> bool:
    """Tell whether the entry is this target's, under its present name or one that is gone."""
    is_its_own = entry.target.name == target.name or is_gone(entry.target, checkout.read)
    return is_its_own and entry.gpu == here.gpu


def set_records(checkout: Checkout, folder: PurePosixPath, records: Sequence[Record]) -> Patch:
    """Return a patch that leaves the folder with these records, and only the kernels they need.

    It keeps the folder's format and its runtime, so it suits a removal, which passes no gates.
    """
    data, read = _read_data(checkout, folder), _reader(checkout, folder)
    before = [record for held in data.values() for record in held]
    changes: dict[str, bytes | None] = {}
    rest = list(records)
    if (old := data.pop(MANIFEST, None)) is not None:
        known = [entry.without_owner() for entry in old]
        kept = tuple(record for record in records if record.without_owner() in known)
        rest = [record for record in records if record not in kept]
        changes |= {} if kept == old else {MANIFEST: format_1.render(kept)}
    if not (changes := changes | _rewrite_targets(data, rest)):
        return {}
    superseded = set(_list(checkout, folder, TARGETS, ".json")) - set(data)
    had = {*_list(checkout, folder, KERNELS, ".py"), *_list_kernels(before, read)}
    unused = had - _list_kernels(records, read)
    return _within(folder, dict.fromkeys(superseded | unused) | changes)


def renew(
    checkout: Checkout, folder: PurePosixPath, records: Sequence[Record], files: Mapping[str, bytes]
) -> Checkout:
    """Return the checkout with these records and kernel files in a folder of today's format.

    The runtime becomes this release's, with the parts that the records of all targets need.
    """
    with_loader = checkout.read(str(folder / scaffold.LOADER)) is not None or any(
        f"{FOLDER}/{scaffold.LOADER}".encode() in source
        for source in find_activators(checkout, folder).values()
    )
    checkout = checkout.patched(_within(folder, {**_migrate(checkout, folder), **files}))
    checkout = checkout.patched(set_records(checkout, folder, records))
    old = dict.fromkeys(_list_runtime(checkout, folder))
    new = scaffold.render(records, with_loader=with_loader)
    return checkout.patched(_within(folder, old | new))


def activate(checkout: Checkout, module: str) -> Checkout:
    """Return the checkout in which the module imports its folder, as those beside it now do too."""
    folder = PurePosixPath(module).with_name(FOLDER)
    for path in sorted({module, *find_activators(checkout, folder)}):
        checkout = checkout.patched(activation.activate(checkout, path))
    return checkout


def move_kernels(
    checkout: Checkout, folder: PurePosixPath, entry: Entry
) -> tuple[Entry, dict[str, bytes]]:
    """Return an entry of format 1 with its code in `kernels/`, and those files. Others stay.

    Only a target's own follow-up may do this. If two moved one file, git could see two renames.
    """
    if entry.file.startswith(f"{KERNELS}/"):
        return entry, {}
    with ignoring(f"moving the kernels of {entry.name}", Refusal):
        if plan := kernels.read_plan(entry, _reader(checkout, folder)):
            allowlist.check_generated(allowlist.parse(plan.source))  # or a person has added to it
            stored = kernels.store(plan)
            return replace(entry, file=stored.file), stored.files
    return entry, {}


def remove_folder(checkout: Checkout, folder: PurePosixPath) -> Patch:
    """Return a patch that removes an empty folder, and the lines that activate it."""
    paths = [MANIFEST, *scaffold.TOP_LEVEL, *_list(checkout, folder, TARGETS, ".json")]
    paths += _list(checkout, folder, KERNELS, ".py")
    paths += _list_runtime(checkout, folder)
    lines = {
        path: activation.remove_activation(source)
        for path, source in find_activators(checkout, folder).items()
    }
    read = _reader(checkout, folder)
    files = _within(folder, {path: None for path in paths if read(path) is not None})
    return {**files, **lines, **packaging.forget_folder(checkout, folder)}


def find_activators(checkout: Checkout, folder: PurePosixPath) -> dict[str, bytes]:
    """Find the modules that activate a folder, with their source."""
    files = sorted((checkout.root / folder.parent).glob("*.py"))
    paths = [str(folder.parent / file.name) for file in files if not file.is_symlink()]
    sources = {path: checkout.read(path) or b"" for path in paths}
    return {path: source for path, source in sources.items() if activation.is_activated(source)}


def _migrate(checkout: Checkout, folder: PurePosixPath) -> Patch:
    """Move a manifest's entries to their targets' files. Their kernel files stay as they are."""
    if (old := _read_data(checkout, folder).get(MANIFEST)) is None:
        return {}
    moved = {
        target_files.migrated_path(target_files.path_of(name)): target_files.render(entries)
        for name, entries in _group_by_target(old).items()
    }
    return {MANIFEST: None, **moved}


def _rewrite_targets(
    data: Mapping[str, Sequence[Record]], records: Sequence[Record]
) -> dict[str, bytes | None]:
    """Return the changes to the files of those targets whose records differ."""
    old = _group_by_target(record for held in data.values() for record in held)
    new = _group_by_target(records)
    changed = {name for name in (*old, *new) if not _are_same(old[name], new[name])}
    outdated = [path for path, held in data.items() if any(r.target.name in changed for r in held)]
    # A person may have put several targets in one file.
    changed |= {record.target.name for path in outdated for record in data[path]}
    files = {target_files.path_of(it): target_files.render(new[it]) for it in changed if new[it]}
    return dict.fromkeys(outdated) | files


def _are_same(old: Collection[Record], new: Collection[Record]) -> bool:
    return all(record in new for record in old) and all(record in old for record in new)


def _group_by_target(records: Iterable[Record]) -> defaultdict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.target.name].append(record)
    return groups


def _list_kernels(records: Iterable[Record], read: Reader) -> set[str]:
    entries = (record for record in records if isinstance(record, (Entry, RewriteEntry)))
    return {path for entry in entries for path in kernels.list_needed(entry, read)}


def _read_data(checkout: Checkout, folder: PurePosixPath) -> dict[str, tuple[Record, ...]]:
    read, paths = _reader(checkout, folder), _list_data(checkout, folder)
    return {path: parse(read(path) or b"", str(folder / path)) for path in paths}


def _list_data(checkout: Checkout, folder: PurePosixPath) -> list[str]:
    manifest = [MANIFEST] if MANIFEST in checkout.list_files(folder) else []
    return manifest + target_files.select_in_force(_list(checkout, folder, TARGETS, ".json"))


def _list(checkout: Checkout, folder: PurePosixPath, child: str, suffix: str) -> list[str]:
    names = checkout.list_files(folder / child)
    return [f"{child}/{name}" for name in names if name.endswith(suffix)]


def _list_runtime(checkout: Checkout, folder: PurePosixPath) -> list[str]:
    packages = scaffold.list_runtime_packages()
    return [path for package in packages for path in _list(checkout, folder, package, ".py")]


def _reader(checkout: Checkout, folder: PurePosixPath) -> Reader:
    return lambda path: checkout.read(str(folder / path))


def _within(folder: PurePosixPath, changes: Patch) -> Patch:
    return {str(folder / path): content for path, content in changes.items()}
