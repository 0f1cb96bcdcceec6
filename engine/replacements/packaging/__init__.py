"""Makes sure that a wheel which holds a module holds its replacement folder too.

Build files are only read as text. What is added names no target and, where a pattern will do, no
path, so that two follow-ups add the same lines and merge in either order.
"""

import re
from pathlib import PurePosixPath

from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.engine.replacements.packaging import hatch, poetry, setuptools
from kernelopt.engine.replacements.packaging.files import UnknownBuild
from kernelopt.engine.replacements.packaging.project import BUILD_FILES, Project
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.rundir import Patch

__all__ = [
    "BUILD_FILES",
    "UnknownBuild",
    "forget_folder",
    "include_folder",
    "list_import_roots",
    "without_folder",
]

_BUILDERS = {"setuptools": setuptools, "hatchling": hatch, "poetry": poetry}
_ITEM = rf'(?:"{FOLDER}"|\{{ ?include = "(?:[^"]*/)?{FOLDER}"[^}}]*\}}|{FOLDER})'
# The folder as one of a list of packages. Unlike a pattern, that fails a build once it is gone.
_LISTED = re.compile(
    rf"^[ \t]*(?:{_ITEM}|packages ?= ?\[?{_ITEM}\]?),?\r?\n|, {_ITEM}(?=[],)\r\n])".encode(),
    re.MULTILINE,
)


def include_folder(checkout: Checkout, module: PurePosixPath) -> Patch:
    """Return what the build needs, which is often nothing, or raise `UnknownBuild`."""
    if not (project := Project.find(checkout, module)):
        return {}
    if builder := _BUILDERS.get(project.builder):
        builder.include_folder(project, module.relative_to(project.folder))
    elif module.stem == project.name and module.parent in (project.folder, project.folder / "src"):
        # The other builders take a package whole, and a lone module by its name.
        raise UnknownBuild(f"{project.builder} builds {module.name} alone")
    return project.get_changes()


def forget_folder(checkout: Checkout, folder: PurePosixPath) -> Patch:
    """Return a patch that takes a folder which is being deleted out of the lists of packages."""
    patch: dict[str, bytes | None] = {}
    for parent in folder.parents:
        inside = folder.parent.relative_to(parent).parts
        for path in (str(parent / name) for name in BUILD_FILES):
            old = checkout.read(path) or b""
            names_it = inside in ((), ("src",)) or f"{folder.parent.name}/{FOLDER}".encode() in old
            if names_it and (new := without_folder(old)) != old:
                patch[path] = new
    return patch


def without_folder(build_file: bytes) -> bytes:
    return _LISTED.sub(b"", build_file)


def list_import_roots(checkout: Checkout, module: PurePosixPath) -> list[PurePosixPath]:
    """Return the folders above the module that are on `sys.path` by convention, nearest first."""
    project = Project.find(checkout, module)
    built = [project.folder / "src", project.folder] if project else []
    return [*built, PurePosixPath()]
