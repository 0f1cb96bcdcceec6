"""The project that builds a module, with its build files open for editing."""

import re
from pathlib import PurePosixPath
from typing import Self

from kernelopt.engine.replacements.packaging.files import PyProject, SetupCfg
from kernelopt.engine.replacements.packaging.setup_py import SetupPy
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.rundir import Patch

BUILD_FILES = ("pyproject.toml", "setup.cfg", "setup.py")
# Without one of these, such a file only configures tools.
_BUILDS = re.compile(
    rb"(?m)^\[(build-system|project|tool\.poetry|metadata|options)\]|^[\w. ]*\bsetup\("
)


class Project:
    def __init__(self, checkout: Checkout, folder: PurePosixPath) -> None:
        self.checkout, self.folder, self.root = checkout, folder, checkout.root / folder
        self.pyproject = PyProject(self.read("pyproject.toml"))
        self.setup_cfg = SetupCfg(self.read("setup.cfg"))
        self.setup_py = SetupPy(self.read("setup.py"))

    @classmethod
    def find(cls, checkout: Checkout, module: PurePosixPath) -> Self | None:
        """Return the nearest project above the module, if there is one."""
        for project in (cls(checkout, folder) for folder in module.parents):
            if any(_BUILDS.search(project.read(name)) for name in BUILD_FILES):
                return project
        return None

    def read(self, name: str) -> bytes:
        return self.checkout.read(str(self.folder / name)) or b""

    @property
    def builder(self) -> str:
        default = "setuptools" if self.pyproject.get("tool", "poetry") is None else "poetry"
        backend = self.pyproject.get("build-system", "build-backend") or default
        return re.split(r"[._:]", str(backend))[0]

    @property
    def name(self) -> str:
        """Return the name of the package or module that a builder looks for by default."""
        name = self.pyproject.get("project", "name") or self.pyproject.get("tool", "poetry", "name")
        return re.sub(r"[-_.]+", "_", str(name or "")).lower()

    def get_changes(self) -> Patch:
        files = zip(BUILD_FILES, (self.pyproject, self.setup_cfg, self.setup_py), strict=True)
        return {str(self.folder / n): it.content for n, it in files if it.content != self.read(n)}
