"""Finds the names that `from … import *` brings into a file.

A package may gather thousands of modules this way. Asking each of them for each name takes
quadratic time, so names are indexed once, and a lookup tests only the modules that have the name.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from kernelopt.bot.discovery.imports import ImportResolver
from kernelopt.bot.discovery.source import Dotted, Import


@dataclass(eq=False)
class StarModule:
    file: str | None  # None: it has no file in the repository
    importer: str  # with `statement`, one of the places that import it
    statement: Import
    bit: int  # its bit in a set of modules, which is a bitmask so that thousands stay small


class StarImports:
    def __init__(
        self,
        resolver: ImportResolver,
        statements: Callable[[str], Sequence[Import]],
        names: Callable[[Collection[str]], Iterable[tuple[str, Iterable[str]]]],
    ) -> None:
        """Take `statements`, which lists a file's star imports, and `names`, what files define."""
        self._resolver, self._statements, self._names = resolver, statements, names
        self._modules: dict[object, StarModule] = {}
        self._imported: dict[str, list[StarModule]] = {}
        self._reached: dict[str, int] = {}
        self._by_name: dict[str, list[StarModule]] = defaultdict(list)
        self._without_file: list[StarModule] = []
        self._packages: list[StarModule] = []

    def lookup(self, path: str, name: Dotted) -> Iterator[StarModule]:
        """Yield the modules that the file may get the name from, however indirectly."""
        if path not in self._reached:
            self._index(path)
            self._reached[path] = self._find_reachable(path)
        packages = self._packages if name[1:] else []  # in `a.b`, `a` may be a submodule
        modules = (*self._by_name.get(name[0], ()), *self._without_file, *packages)
        return (module for module in modules if self._reached[path] & module.bit)

    def _index(self, path: str) -> None:
        pending = {path}
        while pending:
            new: dict[str, StarModule] = {}
            for file in pending - self._imported.keys():
                statements = self._statements(file)
                self._imported[file] = [self._register(file, each, new) for each in statements]
            for file, names in self._names(new):
                for name in names:
                    self._by_name[name].append(new[file])
            pending = set(new)

    def _register(self, importer: str, statement: Import, new: dict[str, StarModule]) -> StarModule:
        file = self._resolver.find_module(importer, statement.level, ".".join(statement.module))
        key = file or (importer if statement.level else "", statement)
        if key not in self._modules:
            module = self._modules[key] = StarModule(
                file, importer, statement, 1 << len(self._modules)
            )
            if not file:
                self._without_file.append(module)
            else:
                new[file] = module
                if file.endswith("__init__.py"):
                    self._packages.append(module)
        return self._modules[key]

    def _find_reachable(self, path: str) -> int:
        reached, pending = 0, list(self._imported[path])
        while pending:
            module = pending.pop()
            if not reached & module.bit:
                known = self._reached.get(module.file or "")
                reached |= module.bit | (known or 0)
                if module.file and known is None:
                    pending += self._imported[module.file]
        return reached
