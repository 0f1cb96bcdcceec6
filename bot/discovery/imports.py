"""Resolves import statements to the files of a repository.

The engine resolves imports for a guard's fingerprint with a narrower search path. That one cannot
be widened to match, since fingerprints in users' files hash the code that it finds.
"""

import functools
import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

# A regex scan is many times faster than a parse, and also reads syntax newer than this interpreter.
_STRING_OR_COMMENT = re.compile(
    r'''"""(?:[^"\\]++|\\.|"(?!""))*+(?:"""|\Z)|"(?:[^"\\\n]++|\\.)*+"?'''
    r"""|'''(?:[^'\\]++|\\.|'(?!''))*+(?:'''|\Z)|'(?:[^'\\\n]++|\\.)*+'?"""
    r"|#[^\n]*+|\\\n",
    re.DOTALL,
)
_IMPORT = re.compile(
    r"[\n;:][ \t]*+(?:from\b[ \t]*+(\.*+)[ \t]*+((?!import\b)[\w.]++)?[ \t]*+)?"
    r"import\b[ \t]*+(\([^()]*+\)|[^\n;]++)"
)


@dataclass
class Imports:
    """These are one file's imports. `import a.b` uses `a/b.py`, and only runs the package `a`."""

    used: set[str] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)


class ImportResolver:
    """A resolver tries the folders that are usually on `sys.path`, which is not known."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths = paths
        self._find_file = functools.cache(self._search)
        self._package_roots: dict[str, list[str]] = defaultdict(list)
        for folder in sorted({posixpath.dirname(path) for path in paths}):
            root, name = posixpath.split(folder)
            if self._is_package(folder) and not self._is_package(root):
                self._package_roots[name].append(root)

    def scan(self, path: str, source: str) -> Imports:
        imports = Imports(packages=self._enclosing_packages(path))
        code = "\n" + _STRING_OR_COMMENT.sub(" ", source)
        for dots, module, listed in _IMPORT.findall(code):
            for name in re.findall(r"([\w.*]+)(?:\s+as\s+\w+)?", listed):
                # In `from a import b`, b is a module if there is one, and otherwise part of a.
                choices = [f"{module}.{name}".lstrip("."), *([module] if dots or module else [])]
                if file := self.find_module(path, len(dots), *choices):
                    imports.used.add(file)
                    imports.packages |= self._enclosing_packages(file)
        return imports

    def find_module(self, importer: str, level: int, *names: str) -> str | None:
        """Return the file of the first of these modules that `importer` could import."""
        return self._find_file(posixpath.dirname(importer), level, names)

    def _search(self, folder: str, level: int, names: tuple[str, ...]) -> str | None:
        roots = self._search_path(folder, level, names[0].partition(".")[0])
        stems = (posixpath.join(root, name.replace(".", "/")) for root in roots for name in names)
        files = (f for stem in stems for f in (posixpath.join(stem, "__init__.py"), f"{stem}.py"))
        return next((file for file in files if file in self._paths), None)

    def _search_path(self, start: str, level: int, top: str) -> list[str]:
        ancestors = [start, *list_ancestors(start)]
        if level:
            return ancestors[level - 1 : level]
        if top in sys.stdlib_module_names:
            return []
        projects = [folder for folder in ancestors if not folder or not self._is_package(folder)]
        roots = [root for folder in projects for root in (folder, posixpath.join(folder, "src"))]
        return [*roots, *self._package_roots.get(top, ()), ancestors[0]]

    def _is_package(self, folder: str) -> bool:
        return posixpath.join(folder, "__init__.py") in self._paths

    def _enclosing_packages(self, path: str) -> set[str]:
        folders = filter(self._is_package, list_ancestors(path))
        return {posixpath.join(folder, "__init__.py") for folder in folders}


def list_ancestors(path: str) -> Iterator[str]:
    """Yield the folders above a path, from the nearest to the root, which is ""."""
    while path:
        path = path.rpartition("/")[0]
        yield path
