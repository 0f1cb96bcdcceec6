"""Which models a change reaches. Inputs are never guessed: a model without any is skipped."""

import json
import posixpath
import re
from collections.abc import Collection, Iterable, Sequence

from kernelopt.bot.discovery import source
from kernelopt.bot.discovery.tree import SourceTree, is_source
from kernelopt.bot.git import Change, Repository
from kernelopt.engine import config as config_file
from kernelopt.engine.config import CONFIG_PATHS, Config
from kernelopt.engine.errors import BadInput
from kernelopt.engine.types import Target

_TEST_FILE = re.compile(r"(^|/)(tests?/|test_[^/]*$|[^/]*_test\.py$|conftest\.py$)")


def config_at(repo: Repository, sha: str) -> Config:
    return find_config(repo, sha) or Config()


def find_config(repo: Repository, sha: str) -> Config | None:
    return config_file.find(lambda path: repo.read(sha, path))


def changed_targets(
    repo: Repository, base_sha: str, head_sha: str, config: Config
) -> tuple[Target, ...]:
    """The targets whose code at the head differs from that at the merge base."""
    merge_base = repo.merge_base(base_sha, head_sha)
    changes = [
        change
        for change in repo.changes(merge_base, head_sha)
        if is_source(change.old or "") or is_source(change.new or "")
    ]
    if not changes:
        return ()
    tree = SourceTree(repo, head_sha)
    edited = _edited_files(changes, SourceTree(repo, merge_base), tree)
    removed = {c.old for c in changes if c.old and is_source(c.old)} - tree.paths
    if not edited and not removed:
        return ()
    proposed = _proposed_paths(repo, head_sha)
    # A model that was removed together with its config entry is not worth a word.
    known = [t for t in _known(tree, config) if t.path not in removed or t.path in proposed]
    graph = tree.import_graph((target.path for target in known), removed)
    reached = graph.reached_by(edited | removed)
    targets = [target for target in known if target.path in reached]
    return (*targets, *_without_inputs(tree, edited - graph.imports.keys(), proposed))


def targets_at(
    repo: Repository, sha: str, config: Config, paths: Sequence[str] = ()
) -> tuple[Target, ...]:
    """The targets that files, folders or `FILE:FACTORY` names stand for. No paths means all."""
    tree = SourceTree(repo, sha)
    known = _known(tree, config)
    if not paths:
        return tuple(known)
    named = (target for path in paths for target in _named(path, tree, known))
    return tuple({target.name: target for target in named}.values())


def survey(repo: Repository, sha: str) -> tuple[Target, ...]:
    """For a first config: files in KernelBench form, evident factories, and skipped modules."""
    tree = SourceTree(repo, sha)
    targets = _known(tree, Config())
    modules = {t.path for t in _without_inputs(tree, tree.mentioning("torch"))}
    for path, text in tree.read(sorted(modules - {target.path for target in targets})):
        found = source.factories(text or "")
        targets += [Target(f"{path}:{name}", path, factory=name) for name in found]
    imported = tree.import_graph(target.path for target in targets).imports.keys()
    return (*targets, *_without_inputs(tree, modules - imported))


def config_line(path: str, factory: str = "build") -> str:
    """An entry for the config's list of targets."""
    model = f"{path}:{factory}"
    return f"  - model: {model if re.fullmatch(r'[A-Za-z0-9_./:-]+', model) else json.dumps(model)}"


def _known(tree: SourceTree, config: Config) -> list[Target]:
    configured = {target.path for target in config.targets if not target.skip_reason}
    found = [path for path in tree.kernelbench_files() if path not in configured]
    return [*config.targets, *(Target(name=path, path=path) for path in found)]


def _edited_files(changes: Sequence[Change], before: SourceTree, after: SourceTree) -> set[str]:
    """Files that are new or whose code differs. One that only moved is neither."""
    old_texts = dict(before.read(change.old for change in changes if change.old))
    old_paths = {change.new: change.old or "" for change in changes if change.new}
    edited = set()
    for path, text in after.read(old_paths):
        old_text = old_texts.get(old_paths[path])
        if text is None or old_text is None or not source.same_code(old_text, text):
            edited.add(path)
    return edited


def _proposed_paths(repo: Repository, head_sha: str) -> set[str]:
    """What the change's own config lists. It only words messages, so a broken one may pass."""
    try:
        targets = config_at(repo, head_sha).targets
    except BadInput:
        return set()
    return {target.path for target in targets if not target.skip_reason}


def _named(name: str, tree: SourceTree, known: Sequence[Target]) -> list[Target]:
    if exact := [target for target in known if target.name == name]:
        return exact
    explicit = config_file.parse_model(name) if ".py:" in name else None
    path = explicit.path if explicit else posixpath.normpath(name)
    files = {file for file in tree.paths if path in (file, ".") or file.startswith(f"{path}/")}
    if not files:
        raise BadInput(f"no Python file or folder of that name at this commit: {name}")
    if explicit:
        return [next((target for target in known if target.name == explicit.name), explicit)]
    if inside := [target for target in known if target.path in files]:
        return inside
    reached = tree.import_graph(target.path for target in known).reached_by(files)
    importers = [target for target in known if target.path in reached]
    if targets := importers or _without_inputs(tree, files):
        return targets
    raise BadInput(f"{name} holds no model, and no target imports it")


def _without_inputs(
    tree: SourceTree, paths: Iterable[str], proposed: Collection[str] = ()
) -> list[Target]:
    targets = []
    for path, text in tree.read(sorted(path for path in paths if not _TEST_FILE.search(path))):
        if classes := source.module_classes(text or ""):
            reason = _why_skipped(path, classes, awaits_merge=path in proposed)
            targets.append(Target(name=path, path=path, skip_reason=reason))
    return targets


def _why_skipped(path: str, classes: Sequence[str], awaits_merge: bool) -> str:
    names = ", ".join(classes[:3]) + (f" and {len(classes) - 3} more" if classes[3:] else "")
    if awaits_merge:
        return (
            f"no inputs are known for {names} yet: the config comes from the base branch, so "
            f"this change's entry in {CONFIG_PATHS[0]} counts once it is merged"
        )
    return (
        f"no inputs are known for {names}. Add a function build() that returns "
        f"(module, inputs), and these lines to {CONFIG_PATHS[0]}:\n"
        f"targets:\n{config_line(path)}"
    )
