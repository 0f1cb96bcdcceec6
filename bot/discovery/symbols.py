"""Resolves names across the files of a commit. Each file is parsed when it is first needed."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from kernelopt.bot.discovery import definitions
from kernelopt.bot.discovery.definitions import Definition
from kernelopt.bot.discovery.imports import ImportResolver
from kernelopt.bot.discovery.source import STAR, Dotted, Import
from kernelopt.bot.discovery.stars import StarImports
from kernelopt.bot.discovery.tree import SourceTree

_MAX_PARTS = 16  # `from a.b import b` inside a/b.py would lengthen a name for ever
_UNDEFINED = Definition()


class Symbol(NamedTuple):
    path: str  # "" for what is not in the repository
    key: str  # such as `Class.method`, or `triton.jit`


class Symbols:
    def __init__(self, tree: SourceTree, old_files: Mapping[str, bytes] | None = None) -> None:
        """Make names resolve also to what a change removed from `old_files`."""
        self._tree, self._old_files = tree, old_files or {}
        self._resolver = ImportResolver(tree.paths.union(self._old_files))
        self._stars = StarImports(self._resolver, self._list_stars, self._list_names)
        self._files: dict[str, dict[str, Definition]] = {"": {}}
        self._resolved: dict[tuple[str, Dotted], frozenset[Symbol]] = {}

    def __getitem__(self, symbol: Symbol) -> Definition:
        return self._file(symbol.path).get(symbol.key) or _UNDEFINED

    def list_defined(self, paths: Collection[str]) -> list[Symbol]:
        self._load(paths)
        return [Symbol(path, key) for path in paths for key in self._files[path]]

    def resolve(self, path: str, names: Iterable[Dotted]) -> set[Symbol]:
        """Return all that the names may refer to in a file, and each import on the way there."""
        found: set[Symbol] = set()
        for name in names:
            if (path, name) not in self._resolved:
                self._resolved[path, name] = self._follow(path, name)
            found |= self._resolved[path, name]
        return found

    def _follow(self, path: str, name: Dotted) -> frozenset[Symbol]:
        found = set()
        pending, seen = [(path, name)], {(path, name)}
        while pending:
            path, name = pending.pop()
            file = self._file(path)
            key, rest = name[0], name[1:]
            while rest and file.get(key, _UNDEFINED).form == "class" and f"{key}.{rest[0]}" in file:
                key, rest = f"{key}.{rest[0]}", rest[1:]
            found.add(Symbol(path, key))  # even if it is undefined: the change may have removed it
            imports = [(path, what) for what in file.get(key, _UNDEFINED).imports]
            if key not in file and STAR in file:
                imports = [(m.importer, m.statement) for m in self._stars.lookup(path, name)]
                rest = name
            for importer, what in imports:
                if not what.level:
                    found.add(Symbol("", ".".join((*what.module, *what.member, *rest))))
                places = set(self._locate(importer, what, rest)) - seen
                seen |= places
                pending += places
        return frozenset(found)

    def _locate(self, path: str, what: Import, rest: Dotted) -> Iterable[tuple[str, Dotted]]:
        """Yield each file and name that `a.b.c` may mean: `b` may be in `a`, or be a submodule."""
        parts = (*what.module, *what.member, *rest)[:_MAX_PARTS]
        for split in range(len(what.module), len(parts)):
            if file := self._resolver.find_module(path, what.level, ".".join(parts[:split])):
                yield file, parts[split:]

    def _list_names(self, paths: Collection[str]) -> Iterator[tuple[str, set[str]]]:
        self._load(paths)
        for path in paths:
            yield path, {*self._files[path], *definitions.read(self._old_files.get(path, b""))}

    def _list_stars(self, path: str) -> list[Import]:
        return self[Symbol(path, STAR)].imports

    def _file(self, path: str) -> dict[str, Definition]:
        if path not in self._files:
            self._load([path])
        return self._files[path]

    def _load(self, paths: Collection[str]) -> None:
        new = [path for path in paths if path not in self._files]
        self._files.update({path: {} for path in new})
        for path, content in self._tree.read(new):
            self._files[path] = definitions.read(content or b"")
