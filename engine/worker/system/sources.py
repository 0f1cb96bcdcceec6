"""Imports the user's files as their own code would, and gives kernels a file to live in."""

import hashlib
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

# An indented import of the replacement folder has a fallback, and says nothing of the module.
_RELATIVE_IMPORT = re.compile(rb"(?m)^(from\s+\.|\s*from\s+\.(?! import kernelopt_replacements))")


def write_kernel_file(folder: Path, source: str) -> Path:
    """Write `source` to a file named by its hash. Triton reads a jit function's text from disk."""
    path = folder / f"kernels_{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    if not path.exists():
        path.write_text(source, encoding="utf-8")
    return path


def import_file(path: Path, root: Path | None = None) -> ModuleType:
    """Import a user's file, leaving no `__pycache__` in the checkout."""
    with mock.patch.object(sys, "dont_write_bytecode", True):
        return _import(path, root or path.parent)


def _import(path: Path, root: Path) -> ModuleType:
    base = _find_import_root(path, root)
    for folder in (root / "src", root, base):
        if folder.is_dir():
            sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]
    parts = path.relative_to(base).with_suffix("").parts
    name = ".".join(parts).removesuffix(".__init__")
    if len(parts) > 1:
        return importlib.import_module(name)
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    while name in sys.modules or "." in name:  # such as a second model.py, or a types.py
        name = f"{name.replace('.', '_')}_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _find_import_root(path: Path, root: Path) -> Path:
    base = path.parent
    while (base / "__init__.py").is_file() and base.name.isidentifier():
        base = base.parent
    if base == path.parent and _RELATIVE_IMPORT.search(path.read_bytes()):
        return root if base != root else root.parent  # a namespace package
    return base
