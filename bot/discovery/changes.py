"""Finds the models and kernels that a change affects."""

import functools
import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from kernelopt.bot.discovery import kernels, source
from kernelopt.bot.discovery.inputs import InputFinder, Inputs
from kernelopt.bot.discovery.targets import deduplicate, list_known, list_skipped, load_config
from kernelopt.bot.discovery.tree import SourceTree, find_dependents, is_source
from kernelopt.bot.git.repository import Change, Repository
from kernelopt.engine.backends.handwritten.commands import attach_commands
from kernelopt.engine.backends.handwritten.edits import guards, staleness
from kernelopt.engine.backends.handwritten.edits.fingerprints import is_outdated_by
from kernelopt.engine.backends.inductor import prune
from kernelopt.engine.config import Config
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import Target
from kernelopt.engine.replacements import folders, manifest

_DEPENDENCY_FILE = re.compile(
    r"(^|/)((requirements|constraints).*\.(txt|in)|pyproject\.toml|environment\.ya?ml|[^/]+\.lock)$"
)
# A lock file gives the version on the line after the name.
_DEPENDENCY = re.compile(rb"(?:torch|triton|helion)\b.*(?:\nversion.*)?")
_KERNEL_IMPORT = re.compile(rb"^[ \t]*(?:from|import)\b.*\b(?:triton|helion)\b", re.MULTILINE)
# A command that has kernels, and none of these, runs no model.
_MODEL_HINTS = (".compile", "Module)", "transformers")

log = logging.getLogger(__name__)


@source.pause_gc()
def find_targets(
    repo: Repository, base_sha: str, head_sha: str, config: Config
) -> tuple[Target, ...]:
    """Return the targets whose code at the head differs from that at the merge base.

    A deleted target that has replacements counts too, so that the run can remove them.
    """
    merge_base = repo.merge_base(base_sha, head_sha)
    before, tree = SourceTree(repo, merge_base), SourceTree(repo, head_sha)
    owners, proposed = _find_owners(repo, merge_base, before), _read_proposed(repo, head_sha)
    # A model that has replacements is a target even if the config does not list it.
    listed = {target.name for target in config.targets}
    unlisted = [t for t in owners if t.name not in listed and not t.commands]
    config = replace(config, targets=(*config.targets, *unlisted))
    changes = repo.diff(merge_base, head_sha)
    targets = _find_affected(changes, before, tree, config, {target.path for target in proposed})
    requirements = filter(_DEPENDENCY_FILE.search, (change.path for change in changes))
    if any(_bumps_triton(repo, merge_base, head_sha, path) for path in requirements):
        log.debug("the version of torch, Triton or Helion changed, so each edit is a target")
        edited = (staleness.find_target(tree.read_file, guard) for guard in _find_guards(tree))
        targets = deduplicate([*(attach_commands(t, config) for t in edited), *targets])
    gone = [
        replace(owner, skip_reason=prune.GONE)
        for owner in owners
        if all(owner.name != target.name for target in proposed)  # if listed, the run reports it
        and folders.is_gone(owner, functools.partial(repo.read, head_sha))
    ]
    if not gone:
        return targets
    # Any new target may be one of these under another name, and then takes over its replacements.
    earlier = {target.name for target in list_known(before, config)}
    added = [t for t in list_known(tree, Config(proposed)) if not (t.name in earlier or t.commands)]
    paths = {target.path for target in added}
    kept = (target for target in targets if not (target.skip_reason and target.path in paths))
    return deduplicate([*kept, *added, *gone])


def _find_owners(repo: Repository, sha: str, tree: SourceTree) -> list[Target]:
    """Return the targets that have replacements."""
    owners: dict[str, Target] = {}
    for path in tree.entries:
        if folders.is_data_file(path):
            with ignoring(f"reading {path}", BadInput):  # a run that needs it reports this
                entries = folders.parse(repo.read(sha, path) or b"", path)
                owners |= {entry.target.name: entry.target for entry in entries}
    read = functools.partial(repo.read, sha)
    return [owner for owner in owners.values() if not folders.is_gone(owner, read)]


def _find_affected(
    changes: Sequence[Change],
    before: SourceTree,
    tree: SourceTree,
    config: Config,
    proposed: Collection[str],
) -> tuple[Target, ...]:
    old_files = _read_edited(changes, before, tree)
    edited = set(old_files)
    removed = {c.old for c in changes if c.old and is_source(c.old)} - tree.paths
    log.debug("edited files: %s; removed files: %s", sorted(edited), sorted(removed))
    others = {path for c in changes for path in (c.old, c.new) if path and not is_source(path)}
    changed = edited | removed | {p for p in others if manifest.FOLDER not in p.split("/")}
    if not changed:
        return ()
    # A model that was removed together with its config entry is not reported.
    known = [t for t in list_known(tree, config) if t.path not in removed or t.path in proposed]
    finder = InputFinder(tree, changed)
    inputs = [finder.find(target) for target in known]
    graph = tree.trace_imports((path for each in inputs for path in each.all), removed)
    reached = find_dependents(graph, changed)
    targets = [
        target
        for target, own in zip(known, inputs, strict=True)
        if own.all & reached
        and (not target.is_command or _affects_command(tree, own, changed, removed))
    ]
    if not edited and not removed:
        return tuple(targets)
    old_files.update((path, content or b"") for path, content in before.read(removed))
    affected = _add_stale_edits(tree, kernels.find_changed(tree, old_files), edited)
    targets += [attach_commands(kernel, config) for kernel in affected]
    return (*targets, *list_skipped(tree, edited - graph.keys(), proposed))


def _add_stale_edits(tree: SourceTree, found: list[Target], edited: set[str]) -> list[Target]:
    """Add the kernels whose edits the change may have made stale.

    A sibling stands for its original, and an edit with no fingerprint counts once its file changes.
    """
    targets = {target.name: target for target in found}
    for guard in _find_guards(tree):
        was_sibling = targets.pop(f"{guard.path}:{guard.sibling}", None)
        if was_sibling or is_outdated_by(tree.read_file, guard, edited):
            original = staleness.find_target(tree.read_file, guard)
            targets.setdefault(original.name, original)
    return list(targets.values())


def _find_guards(tree: SourceTree) -> list[guards.Guard]:
    texts = tree.read_text(sorted(tree.grep(*guards.MARKERS)))
    return [guard for path, text in texts for guard in guards.find(path, text)]


def _bumps_triton(repo: Repository, base_sha: str, head_sha: str, path: str) -> bool:
    """Return whether the file now asks for another Triton, Helion or torch, which pins Triton."""
    old, new = (_DEPENDENCY.findall(repo.read(sha, path) or b"") for sha in (base_sha, head_sha))
    return old != new


def _affects_command(
    tree: SourceTree, inputs: Inputs, changed: set[str], removed: set[str]
) -> bool:
    """Return whether a command is affected as a whole. Changed kernels are targets of their own."""
    if any(path in inputs.named or not is_source(path) for path in inputs.all & changed):
        return True
    graph = tree.trace_imports(inputs.all, removed)
    mentions = tree.read(graph.keys() & tree.grep("triton", "helion"))
    kernel_files = {path: code for path, code in mentions if code and _KERNEL_IMPORT.search(code)}
    if kernel_files and graph.keys().isdisjoint(tree.grep(*_MODEL_HINTS)):
        return False
    kernels_only = {
        path
        for path in kernel_files.keys() & changed
        if not source.find_module_classes(kernel_files[path])
    }
    return not inputs.all.isdisjoint(find_dependents(graph, changed - kernels_only))


def _read_edited(
    changes: Sequence[Change], before: SourceTree, after: SourceTree
) -> dict[str, bytes]:
    """Return the old bytes of each file that is new or has other code. A move is no edit."""
    old_files = dict(before.read(change.old for change in changes if change.old))
    old_paths = {change.new: change.old or "" for change in changes if change.new}
    edited = {}
    for path, new in after.read(old_paths):
        old = old_files.get(old_paths[path])
        if new is None or old is None or not source.is_same_code(old, new):
            edited[path] = old or b""
    return edited


def _read_proposed(repo: Repository, head_sha: str) -> tuple[Target, ...]:
    """Return the targets in the head's config. It may be invalid, since the base's governs."""
    with ignoring("reading the head's config", BadInput):
        return load_config(repo, head_sha).targets
    return ()
