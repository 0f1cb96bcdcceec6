"""Sorts the files that a command read by what `pr` needs to be told about each."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from kernelopt.bot.discovery.imports import list_ancestors
from kernelopt.bot.discovery.inputs import InputFinder
from kernelopt.bot.discovery.tree import MAX_SOURCE_BYTES, SourceTree
from kernelopt.bot.git.repository import Repository
from kernelopt.engine.core.types import Target
from kernelopt.engine.replacements.manifest import FOLDER

MAX_LISTED = 3  # files of one kind in one top folder; more become a wildcard

# Tools read these on their own account, and they say nothing about a model.
_INCIDENTAL = re.compile(
    rf"(^|/)(\.|({FOLDER}|__pycache__|site-packages|[^/]*\.(egg|dist)-info)/"
    r"|(pyproject\.toml|setup\.cfg|(tox|pytest)\.ini)$)"
)


@dataclass(frozen=True)
class Needs:
    paths: tuple[str, ...] = ()  # patterns of the files that discovery would not tie to it
    data: tuple[str, ...] = ()  # files and folders that git ignores
    uncommitted: tuple[str, ...] = ()


def find_needs(
    repo: Repository, target: Target, read: Collection[str], *, runs_model: bool
) -> Needs:
    """Return what the command needs. Changed kernels are found wherever they are imported from."""
    files = {path for path in read if not _INCIDENTAL.search(path)}
    ignored = _list_files(repo, "--others", "--ignored", "--exclude-standard", "--directory")
    data = {path for path in files if not ignored.isdisjoint([path, *list_ancestors(path)])}
    folders = {_choose_folder(path, ignored) for path in data}
    outermost = (folder for folder in folders if folders.isdisjoint(list_ancestors(folder)))
    tracked, new = (
        _list_files(repo, "--cached"),
        _list_files(repo, "--others", "--exclude-standard"),
    )
    kept = (files - data) & (tracked | new)  # but not those of a submodule
    needs = Needs(data=tuple(sorted(outermost)), uncommitted=tuple(sorted(kept - tracked)))
    if not (head := repo.find("HEAD")):
        return needs
    # Discovery reads commits, so it gets one that has the text files as they are on disk.
    starts = ((path, _read_start(repo, path)) for path in kept)
    patch = {path: start for path, start in starts if b"\0" not in start}
    tree = SourceTree(repo, repo.commit_patch(head, patch, "What a command read"))
    # Settings come first, since they may name the code.
    for group in (kept - tree.paths, kept & tree.paths if runs_model else set()):
        patterns = _make_patterns(group - _find_reached(tree, target))
        target = replace(target, paths=(*target.paths, *patterns))
    return replace(needs, paths=target.paths)


def _list_files(repo: Repository, *flags: str) -> set[str]:
    listing = os.fsdecode(repo.run("ls-files", "-z", *flags))
    return {path.rstrip("/") for path in listing.split("\0") if path}


def _read_start(repo: Repository, path: str) -> bytes:
    with (repo.path / path).open("rb") as file:
        return file.read(MAX_SOURCE_BYTES + 1)


def _choose_folder(path: str, ignored: Collection[str]) -> str:
    """Return the outermost ignored folder around a file, or its own, but never the root."""
    around = [folder for folder in list_ancestors(path) if folder in ignored]
    return around[-1] if around else posixpath.dirname(path) or path


def _find_reached(tree: SourceTree, target: Target) -> set[str]:
    """Return the files that discovery knows of, with those that only a package's import loads."""
    reached: set[str] = set()
    found = InputFinder(tree).find(target).all
    while found - reached:
        graph = tree.trace_imports(found - reached)
        reached |= found | graph.keys()
        found = {package for imports in graph.values() for package in imports.packages}
    return reached


def _make_patterns(paths: Collection[str]) -> Iterator[str]:
    groups = defaultdict(list)
    for path in sorted(paths):
        groups[path.partition("/")[0], posixpath.splitext(path)[1]].append(path)
    for (_, suffix), group in groups.items():
        if len(group) > MAX_LISTED:
            yield f"{_escape(posixpath.commonpath(group))}/**/*{_escape(suffix)}"
        else:
            yield from map(_escape, group)


def _escape(path: str) -> str:
    """Return a pattern for this path. `?` also stands for what a pattern may not hold."""
    return re.sub(r"^[!#]|[*\[\]\\{,\n]| $", "?", path)
