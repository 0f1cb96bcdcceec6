"""Which models and kernels a change reaches. Inputs are never guessed: what has none is skipped."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from kernelopt.bot.discovery import kernels, source
from kernelopt.bot.discovery.targets import list_known, list_skipped, load_config
from kernelopt.bot.discovery.tree import SourceTree, is_source
from kernelopt.bot.git.repository import Change, Repository
from kernelopt.engine.backends.handwritten.commands import attach_commands
from kernelopt.engine.backends.handwritten.edits import guards, staleness
from kernelopt.engine.backends.handwritten.edits.fingerprints import is_outdated_by
from kernelopt.engine.backends.inductor import prune
from kernelopt.engine.config import Config
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Target
from kernelopt.engine.replacements import folders, manifest

_DEPENDENCY_FILE = re.compile(
    r"(^|/)((requirements|constraints).*\.(txt|in)|pyproject\.toml|environment\.ya?ml|[^/]+\.lock)$"
)
# A lock file gives the version on the line after the name.
_DEPENDENCY = re.compile(rb"(?:torch|triton|helion)\b.*(?:\nversion.*)?")


@source.without_collection()
def find_targets(
    repo: Repository, base_sha: str, head_sha: str, config: Config
) -> tuple[Target, ...]:
    """The targets whose code at the head differs from that at the merge base.

    One that has replacements and is deleted counts too, so that the run can remove them.
    """
    merge_base = repo.merge_base(base_sha, head_sha)
    before, tree = SourceTree(repo, merge_base), SourceTree(repo, head_sha)
    owners, proposed = _owners(repo, merge_base, before), _proposed(repo, head_sha)
    # A model that has replacements is looked after, even if the config does not list it.
    listed = {target.name for target in config.targets}
    unlisted = [t for t in owners if t.name not in listed and not t.commands]
    config = replace(config, targets=(*config.targets, *unlisted))
    changes = repo.diff(merge_base, head_sha)
    targets = _reached(changes, before, tree, config, {target.path for target in proposed})
    if any(_moves_triton(repo, merge_base, head_sha, change) for change in changes):
        edited = (staleness.find_target(_reader(tree), guard) for guard in _guards(tree))
        targets = tuple({t.name: t for t in (*_with_commands(edited, config), *targets)}.values())
    gone = [
        replace(owner, skip_reason=prune.GONE)
        for owner in owners
        if all(owner.name != target.name for target in proposed)  # or else it is a mistake
        and folders.is_gone(owner, functools.partial(repo.read, head_sha))
    ]
    if not gone:
        return targets
    # Any new target may be one of these under another name, and then takes over its replacements.
    earlier = {target.name for target in list_known(before, config)}
    heirs = [t for t in list_known(tree, Config(proposed)) if not (t.name in earlier or t.commands)]
    paths = {heir.path for heir in heirs}
    targets = tuple(t for t in targets if not (t.skip_reason and t.path in paths))
    return tuple({target.name: target for target in (*targets, *heirs, *gone)}.values())


def _owners(repo: Repository, sha: str, tree: SourceTree) -> list[Target]:
    """The targets that have replacements."""
    owners: dict[str, Target] = {}
    for path in tree.entries:
        if f"/{path}".endswith(f"/{manifest.FOLDER}/{manifest.FILE}"):
            with contextlib.suppress(BadInput):  # the run says so, if it needs that folder
                entries = manifest.parse(repo.read(sha, path) or b"", path)
                owners |= {entry.target.name: entry.target for entry in entries}
    read = functools.partial(repo.read, sha)
    return [owner for owner in owners.values() if not folders.is_gone(owner, read)]


def _reached(
    all_changes: Sequence[Change],
    before: SourceTree,
    tree: SourceTree,
    config: Config,
    proposed: Collection[str],
) -> tuple[Target, ...]:
    changes = [
        change
        for change in all_changes
        if is_source(change.old or "") or is_source(change.new or "")
    ]
    if not changes:
        return ()
    old_texts = _edited_files(changes, before, tree)
    edited = set(old_texts)
    removed = {c.old for c in changes if c.old and is_source(c.old)} - tree.paths
    if not edited and not removed:
        return ()
    # A model that was removed together with its config entry is not worth a word.
    known = [t for t in list_known(tree, config) if t.path not in removed or t.path in proposed]
    graph = tree.import_graph((target.path for target in known), removed)
    reached = graph.reached_by(edited | removed)
    targets = [
        target
        for target in known
        if target.path in reached
        and (not target.is_command or _concerns_command(tree, target, edited | removed, removed))
    ]
    old_texts.update((path, text or "") for path, text in before.read(removed))
    targets += _with_commands(_with_edits(tree, kernels.changed(tree, old_texts), edited), config)
    return (*targets, *list_skipped(tree, edited - graph.imports.keys(), proposed))


def _with_edits(tree: SourceTree, found: list[Target], edited: Collection[str]) -> list[Target]:
    """Count in the kernels of edits that the change may have made stale.

    A sibling stands for its original, and an edit with no fingerprint counts once its file changes.
    """
    targets, read = {target.name: target for target in found}, _reader(tree)
    for guard in _guards(tree):
        was_sibling = targets.pop(f"{guard.path}:{guard.sibling}", None)
        if was_sibling or is_outdated_by(read, guard, edited):
            original = staleness.find_target(read, guard)
            targets.setdefault(original.name, original)
    return list(targets.values())


def _guards(tree: SourceTree) -> list[guards.Guard]:
    texts = tree.read(sorted(tree.mentioning(*guards.MARKERS)))
    return [guard for path, text in texts for guard in guards.find(path, text or "")]


def _reader(tree: SourceTree) -> Callable[[str], bytes | None]:
    @functools.cache
    def read(path: str) -> bytes | None:
        return next((text.encode() for _, text in tree.read([path]) if text is not None), None)

    return read


def _moves_triton(repo: Repository, base_sha: str, head_sha: str, change: Change) -> bool:
    """Whether it changes which Triton or Helion is asked for. torch brings its own Triton."""
    path = change.new or change.old or ""
    if not _DEPENDENCY_FILE.search(path):
        return False
    old, new = (_DEPENDENCY.findall(repo.read(sha, path) or b"") for sha in (base_sha, head_sha))
    return old != new


def _with_commands(found: Iterable[Target], config: Config) -> list[Target]:
    return [attach_commands(target, config) for target in found]


def _concerns_command(
    tree: SourceTree, command: Target, changed: set[str], removed: set[str]
) -> bool:
    """A command stands for all that it runs, so a change to some kernels does not name it."""
    if command.path in changed:
        return True
    graph = tree.import_graph([command.path], removed)
    if graph.imports.keys().isdisjoint(tree.mentioning(".compile")):
        return False
    kernels_only = {
        path
        for path, text in tree.read(changed.intersection(tree.mentioning("triton", "helion")))
        if not source.module_classes(text or "")
    }
    return command.path in graph.reached_by(changed - kernels_only)


def _edited_files(
    changes: Sequence[Change], before: SourceTree, after: SourceTree
) -> dict[str, str]:
    """The old text of files that are new or whose code differs. One that only moved is neither."""
    old_texts = dict(before.read(change.old for change in changes if change.old))
    old_paths = {change.new: change.old or "" for change in changes if change.new}
    edited = {}
    for path, text in after.read(old_paths):
        old_text = old_texts.get(old_paths[path])
        if text is None or old_text is None or not source.same_code(old_text, text):
            edited[path] = old_text or ""
    return edited


def _proposed(repo: Repository, head_sha: str) -> tuple[Target, ...]:
    """What the change's own config lists. The base's config rules, so a broken one may pass."""
    try:
        return load_config(repo, head_sha).targets
    except BadInput:
        return ()
