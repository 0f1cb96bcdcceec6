"""The Python files of one commit, read only when they are needed."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from kernelopt.bot.discovery import source
from kernelopt.bot.discovery.imports import ImportResolver, Imports
from kernelopt.bot.git.repository import GitError, Repository
from kernelopt.engine.replacements import manifest

MAX_SOURCE_BYTES = 2 * 1024 * 1024

_TEST_FILE = re.compile(r"(^|/)(tests?/|test_[^/]*$|[^/]*_test\.py$|conftest\.py$)")


def is_test(path: str) -> bool:
    return bool(_TEST_FILE.search(path))


def is_source(path: str) -> bool:
    return path.endswith(".py") and manifest.FOLDER not in path.split("/")


@dataclass(frozen=True)
class ImportGraph:
    """Some entry files, and all that they import."""

    imports: dict[str, Imports]

    def reached_by(self, changed: set[str]) -> set[str]:
        """The changed files, and those that import one of them, however indirectly."""
        importers = defaultdict(list)
        pending = list(changed)
        for path, imports in self.imports.items():
            for used in imports.used:
                importers[used].append(path)
            if imports.packages & changed:
                pending.append(path)
        reached = set()
        while pending:
            path = pending.pop()
            reached.add(path)
            pending.extend(importers.pop(path, ()))
        return reached


class SourceTree:
    def __init__(self, repo: Repository, sha: str) -> None:
        self._repo = repo
        self._sha = sha
        self.entries = repo.list_entries(sha)
        self.paths = {path for path in self.entries if is_source(path)}

    def read(self, paths: Iterable[str]) -> Iterator[tuple[str, str | None]]:
        """Each file that exists with its text, which is None if it is over the size limit."""
        entries = {path: self.entries[path] for path in paths if path in self.paths}
        if not entries:
            return
        for path, content in zip(entries, self._repo.read_blobs(entries.values()), strict=True):
            yield path, source.decode(content) if len(content) <= MAX_SOURCE_BYTES else None

    def kernelbench_files(self) -> list[str]:
        texts = self.read(self.mentioning("get_init_inputs"))
        return [path for path, text in texts if source.in_kernelbench_form(text or "")]

    def mentioning(self, *words: str) -> list[str]:
        """The files that hold any of the words."""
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

    def import_graph(self, entries: Iterable[str], removed: Collection[str] = ()) -> ImportGraph:
        """Imports of `removed` files still resolve, since removing a file reaches its importers."""
        resolver = ImportResolver(self.paths.union(removed))
        imports: dict[str, Imports] = {}
        pending = set(entries)
        while pending:
            found = {path: resolver.imports(path, text or "") for path, text in self.read(pending)}
            imports.update(found)
            pending = {used for each in found.values() for used in each.used} - imports.keys()
        return ImportGraph(imports)
