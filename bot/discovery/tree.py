"""Reads the Python files of one commit on demand, and builds the graph of their imports."""

import functools
import importlib.util
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from kernelopt.bot.discovery.graphs import find_leading_to
from kernelopt.bot.discovery.imports import ImportResolver, Imports
from kernelopt.bot.git.repository import GitError, Repository
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.replacements import manifest

ImportGraph = dict[str, Imports]  # by path

MAX_SOURCE_BYTES = 2 * 1024 * 1024

_TEST_FILE = re.compile(r"(^|/)(tests?/|test_[^/]*$|[^/]*_test\.py$|conftest\.py$)")


def is_test(path: str) -> bool:
    return bool(_TEST_FILE.search(path))


def is_source(path: str) -> bool:
    return path.endswith(".py") and manifest.FOLDER not in path.split("/")


def find_dependents(graph: ImportGraph, changed: set[str]) -> set[str]:
    """Return the changed files, and those that import one of them, however indirectly."""
    used = {path: imports.used for path, imports in graph.items()}
    members = (path for path, imports in graph.items() if imports.packages & changed)
    return find_leading_to(used, [*changed, *members])


class SourceTree:
    def __init__(self, repo: Repository, sha: str) -> None:
        self._repo = repo
        self._sha = sha
        self.entries = repo.list_entries(sha)
        self.paths = {path for path in self.entries if is_source(path)}
        self.read_file = functools.cache(lambda path: dict(self.read([path])).get(path))
        self.grep = functools.cache(self._grep)

    def read(self, paths: Iterable[str]) -> Iterator[tuple[str, bytes | None]]:
        """Yield each Python file among `paths` with its bytes, or with None if it is too large."""
        entries = {path: self.entries[path] for path in paths if path in self.paths}
        if not entries:
            return
        for path, content in zip(entries, self._repo.read_blobs(entries.values()), strict=True):
            yield path, content if len(content) <= MAX_SOURCE_BYTES else None

    def read_text(self, paths: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yield each file with its text, which is empty if it is too large or cannot be decoded."""
        for path, content in self.read(paths):
            text = ""
            with ignoring(f"decoding {path}", SyntaxError, ValueError, LookupError):
                text = importlib.util.decode_source(content or b"")
            yield path, text

    def read_any(self, paths: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yield each text file among `paths`, Python or not, unless it is too large."""
        listed = ((path, self.entries.get(path)) for path in paths)
        entries = {path: entry for path, entry in listed if entry and entry.is_file}
        if not entries:
            return
        for path, content in zip(entries, self._repo.read_blobs(entries.values()), strict=True):
            if len(content) <= MAX_SOURCE_BYTES and b"\0" not in content:
                yield path, content.decode(errors="replace")

    def _grep(self, *words: str) -> Sequence[str]:
        """Return the Python files that contain any of the words."""
        flags = ("--files-with-matches", "--fixed-strings", "--null", "--no-color")
        patterns = [part for word in words for part in ("-e", word)]
        try:
            listing = self._repo.run(
                *("grep", *flags, "--no-recurse-submodules", *patterns, self._sha, "--", "*.py"),
                env={"GIT_LITERAL_PATHSPECS": "0"},
            )
        except GitError as error:
            if error.status != 1:  # no match
                raise
            return []
        return [name.partition(":")[2] for name in os.fsdecode(listing).split("\0")[:-1]]

    def trace_imports(self, entries: Iterable[str], removed: Collection[str] = ()) -> ImportGraph:
        """Follow imports from `entries`, also to `removed` files, whose importers are affected."""
        resolver = ImportResolver(self.paths.union(removed))
        imports: ImportGraph = {}
        pending = set(entries)
        while pending:
            found = {path: resolver.scan(path, text) for path, text in self.read_text(pending)}
            imports.update(found)
            pending = {used for each in found.values() for used in each.used} - imports.keys()
        return imports
