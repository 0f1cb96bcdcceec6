"""setuptools leaves JSON out of a wheel, and every package that it is not told of."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any

from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.engine.replacements.packaging.files import UnknownBuild
from kernelopt.engine.replacements.packaging.project import Project
from kernelopt.engine.replacements.packaging.setup_py import COMPUTED

# As data, the Python files are included whether or not their folders count as packages.
FILES = ("**/*.py", "**/*.json")
TABLE = ("tool", "setuptools")


class _Settings:
    """These are the settings of all three files. The first file that has one overrides the rest."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._files: list[tuple[Any, tuple[str, ...]]] = [
            (project.pyproject, TABLE),
            (project.setup_py, ()),
            (project.setup_cfg, ()),
        ]

    def get(self, *keys: str) -> Any:
        file, prefix = self._find_home(keys[0])
        return file.get(*prefix, *keys)

    def extend(self, keys: Sequence[str], items: Sequence[str]) -> None:
        present = self.get(*keys)
        if missing := [it for it in items if present in (None, COMPUTED) or it not in present]:
            file, prefix = self._find_home(keys[0])
            file.extend((*prefix, *keys), missing)

    def _find_home(self, setting: str) -> tuple[Any, tuple[str, ...]]:
        """Return the file that has the setting, or else the one that describes the project."""
        for key in (setting, "packages", "py-modules"):
            found = [(it, at, it.get(*at, key)) for it, at in self._files]
            known = [each for each in found if each[2] not in (None, COMPUTED)]
            for file, prefix, _ in known or [each for each in found if each[2] is COMPUTED]:
                return file, prefix
        if self._project.pyproject.get("project"):
            return self._files[0]
        return self._files[1 if self._project.setup_py.get("name") else 2]


def include_folder(project: Project, module: PurePosixPath) -> None:
    settings, folder = _Settings(project), module.parent
    packages, modules = settings.get("packages"), settings.get("py-modules")
    places, is_automatic = settings.get("package-dir"), packages is None and modules is None
    places = places if isinstance(places, dict) else {}
    where = settings.get("packages", "find", "where") if isinstance(packages, dict) else None
    top = places.get("") or (where[0] if isinstance(where, list) else None)
    top = top or ("src" if is_automatic and (project.root / "src").is_dir() else ".")
    if is_automatic and top == "." and not places and not folder.parts:
        packages, modules = _pin_flat_layout(project, settings)
    elif is_automatic:
        packages, modules = {"find": {}}, COMPUTED
    is_package = (project.root / folder / "__init__.py").is_file() and (folder.parts or places)
    if folder == PurePosixPath(top) and not is_package:
        if modules is COMPUTED or module.stem in (modules or ()):
            _add_top_level(settings, packages)
    elif _may_hold(packages, folder, top, is_package=bool(is_package)):
        settings.extend(("package-data", "*"), [f"{FOLDER}/{pattern}" for pattern in FILES])


def _may_hold(packages: Any, folder: PurePosixPath, top: str, *, is_package: bool) -> bool:
    if isinstance(packages, list | tuple):
        return not folder.parts or any(name.split(".")[-1] in folder.parts for name in packages)
    from setuptools.discovery import FlatLayoutPackageFinder  # slow to import

    is_aside = folder.parts[:1] and folder.parts[0] in FlatLayoutPackageFinder.DEFAULT_EXCLUDE
    return packages is not None and (is_package or (folder.is_relative_to(top) and not is_aside))


def _add_top_level(settings: _Settings, packages: Any) -> None:
    if packages is COMPUTED:
        raise UnknownBuild("setup.py computes its packages")
    only = settings.get("packages", "find", "include") if isinstance(packages, dict) else None
    if not isinstance(packages, dict):
        settings.extend(("packages",), [FOLDER])
    elif only is COMPUTED or (only and not any(fnmatchcase(FOLDER, each) for each in only)):
        settings.extend(("packages", "find", "include"), [FOLDER])
    settings.extend(("package-data", FOLDER), FILES)


def _pin_flat_layout(project: Project, settings: _Settings) -> tuple[Any, Any]:
    """Write down what setuptools finds by itself. With a second top-level package, it gives up."""
    from setuptools.discovery import FlatLayoutModuleFinder, FlatLayoutPackageFinder

    folders = (it.name for it in project.root.iterdir() if it.is_dir() and it.name != FOLDER)
    aside = FlatLayoutPackageFinder.DEFAULT_EXCLUDE
    packages = [
        n for n in folders if n.isidentifier() and not any(fnmatchcase(n, p) for p in aside)
    ]
    modules = [] if packages else FlatLayoutModuleFinder.find(project.root)
    patterns = [pattern for name in packages for pattern in (name, f"{name}.*")]
    if len(packages) == 1 and project.pyproject.get("project"):
        settings.extend(("packages", "find", "include"), patterns)
    elif len(packages) == 1:
        found = FlatLayoutPackageFinder.find(project.root, include=patterns)
        settings.extend(("packages",), sorted(found))
    elif len(modules) == 1:
        settings.extend(("py-modules",), modules)
    return None, modules if len(modules) == 1 else ()
