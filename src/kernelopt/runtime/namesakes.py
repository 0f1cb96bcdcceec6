"""Activates the folders that another one of the same name hides.

A process imports one top-level `kernelopt_replacements`. A second module that imports
that name, with a folder of its own beside it, is given the first module's.
"""

import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

NAME = "kernelopt_replacements"


def activate_hidden() -> Iterator[Any]:
    """Import each hidden folder under a name of its own, and yield its runtime."""
    known = vars(sys).get("_kernelopt_folders", {})
    for module, file in _find_importers():
        folder = (Path(file).parent / NAME).resolve()
        if folder not in known and (folder / "targets").is_dir():
            name = f"{NAME}_{len(known)}"
            spec: Any = importlib.util.spec_from_file_location(
                name, folder / "__init__.py"
            )
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
            setattr(module, NAME, sys.modules[name])
            yield known[folder]


def _find_importers() -> Iterator[tuple[ModuleType, str]]:
    first, state = sys.modules.get(NAME), vars(sys)
    if first is None or state.get("_kernelopt_modules") == len(sys.modules):
        return  # nothing was imported since the last time
    state["_kernelopt_modules"] = len(sys.modules)
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Any other way of looking would wake a lazy module.
            scope = object.__getattribute__(module, "__dict__")
            if scope.get(NAME) is first and scope.get("__file__"):
                yield module, scope["__file__"]
