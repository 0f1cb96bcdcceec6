"""Which of a repository's files an import statement loads."""

import posixpath
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

# A scan is many times faster than a parse, and also reads syntax newer than this interpreter.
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
    """`import a.b` runs `a/__init__.py` too, but makes no use of what that file imports."""

    used: set[str] = field(default_factory=set)
    packages: set[str] = field(default_factory=set)


class ImportResolver:
    """The import path is not known, so it tries the folders that are usually on it."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths = paths
        self._modules: dict[tuple[str, int, str], str | None] = {}
        self._package_roots: dict[str, list[str]] = defaultdict(list)
        for folder in sorted({posixpath.dirname(path) for path in paths}):
            root, name = posixpath.split(folder)
            if self._is_package(folder) and not self._is_package(root):
                self._package_roots[name].append(root)

    def imports(self, path: str, source: str) -> Imports:
        imports = Imports(packages=self._enclosing_packages(path))
        code = "\n" + _STRING_OR_COMMENT.sub(" ", source)
        for dots, module, listed in _IMPORT.findall(code):
            for name in re.findall(r"([\w.*]+)(?:\s+as\s+\w+)?", listed):
                # In `from a import b`, b is a module if there is one, and otherwise part of a.
                choices = [f"{module}.{name}".lstrip("."), *([module] if dots or module else [])]
                roots = self._roots(path, len(dots), choices[0].partition(".")[0])
                files = (self._file(root, choice) for root in roots for choice in choices)
                if file := next(filter(None, files), None):
                    imports.used.add(file)
                    imports.packages |= self._enclosing_packages(file)
        return imports

    def module(self, importer: str, level: int, name: str) -> str | None:
        key = (posixpath.dirname(importer), level, name)
        if key not in self._modules:
            roots = self._roots(importer, level, name.partition(".")[0])
            files = (self._file(root, name) for root in roots)
            self._modules[key] = next(filter(None, files), None)
        return self._modules[key]

    def _roots(self, importer: str, level: int, top: str) -> list[str]:
        ancestors = list(_ancestors(importer))
        if level:
            return ancestors[level - 1 : level]
        if top in sys.stdlib_module_names:
            return []
        projects = [folder for folder in ancestors if not folder or not self._is_package(folder)]
        roots = [root for folder in projects for root in (folder, posixpath.join(folder, "src"))]
        return [*roots, *self._package_roots.get(top, ()), ancestors[0]]

    def _file(self, root: str, module: str) -> str | None:
        stem = posixpath.join(root, module.replace(".", "/"))
        files = (posixpath.join(stem, "__init__.py"), f"{stem}.py")
        return next((file for file in files if file in self._paths), None)

    def _is_package(self, folder: str) -> bool:
        return posixpath.join(folder, "__init__.py") in self._paths

    def _enclosing_packages(self, path: str) -> set[str]:
        folders = filter(self._is_package, _ancestors(path))
        return {posixpath.join(folder, "__init__.py") for folder in folders}


def _ancestors(path: str) -> Iterator[str]:
    """Nearest first, ending with "" for the root."""
    while path:
        path = path.rpartition("/")[0]
        yield path
