"""Works out how a module is loaded, and so which import finds the folder beside it.

Only the checkout's text counts, and nothing about a target, so that two follow-ups write the same.
"""

import ast
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import PurePosixPath

from kernelopt.engine.core import syntax
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.replacements import packaging
from kernelopt.engine.replacements.activation.import_order import DEFINITIONS, list_imports
from kernelopt.engine.replacements.activation.statements import (
    BY_PATH,
    BY_PATH_AFTER_PATHLIB,
    EITHER_WAY,
    write_import,
)
from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.engine.store.checkout import Checkout, walk_source_folders

MAX_FOLDERS, MAX_FILES = 2000, 5000  # that are searched for importers, beyond the module's own
_LOADS_BY_PATH = re.compile(rb"spec_from_file_location|SourceFileLoader|run_path|\bexec\(")


def choose_statement(
    checkout: Checkout, module: PurePosixPath, source: bytes, *, is_shipped: bool
) -> str:
    """Return the shortest statement that works in every way in which the module is loaded."""
    tree = ast.parse(source)
    # transformers copies the code of a model with an `auto_map` file by file.
    is_copied = b"auto_map" in (checkout.read(str(module.with_name("config.json"))) or b"")
    if is_shipped and not is_copied and (found := _choose_import(checkout, module, tree, source)):
        return found
    has_pathlib = any(ast.unparse(node) == "import pathlib" for node in list_imports(tree))
    return BY_PATH_AFTER_PATHLIB if has_pathlib else BY_PATH


def _choose_import(
    checkout: Checkout, module: PurePosixPath, tree: ast.Module, source: bytes
) -> str | None:
    # An import like one that the module always makes cannot fail where that one works.
    imported = [name for node in list_imports(tree) for name in _list_modules(node)]
    if any(name.startswith(".") for name in imported):
        return write_import(".")
    folder, roots = module.parent, packaging.list_import_roots(checkout, module)
    is_script, is_package = _may_be_script(tree, source), _is_module(checkout, folder / "__init__")
    siblings = {name.partition(".")[0] for name in imported} - {module.stem, *folder.parts}
    uses_sibling = any(
        _is_module(checkout, folder / name) for name in siblings - sys.stdlib_module_names
    )
    own = _find_own_package(checkout, folder, roots, imported)
    if own and not uses_sibling and (is_package or not is_script):
        return write_import(own)
    ways = set(_find_ways(checkout, module))
    if "by path" in ways or not module.stem.isidentifier():
        return None
    is_in_package = is_package or "in a package" in ways
    if not is_in_package and (folder in roots or uses_sibling):
        return write_import("")
    if not is_in_package and not is_script:
        return write_import("") if "by a sibling" in ways else EITHER_WAY if ways else None
    may_be_alone = is_script or uses_sibling or folder in roots or ways - {"in a package"}
    return EITHER_WAY if may_be_alone else write_import(".")


def _list_modules(node: ast.Import | ast.ImportFrom) -> list[str]:
    if isinstance(node, ast.Import):
        return [name.name for name in node.names]
    return ["." * node.level + (node.module or "")]


def _is_module(checkout: Checkout, path: PurePosixPath) -> bool:
    return any((checkout.root / file).is_file() for file in (f"{path}.py", path / "__init__.py"))


def _find_own_package(
    checkout: Checkout, folder: PurePosixPath, roots: list[PurePosixPath], imported: list[str]
) -> str | None:
    """Return the folder's dotted name, if the module already imports from its package by name."""
    for root in (each for each in roots if each in folder.parents):
        parts = folder.relative_to(root).parts
        paths = (name.split(".") for name in imported)
        is_used = any(p[0] == parts[0] and _is_module(checkout, root.joinpath(*p)) for p in paths)
        if is_used and all(part.isidentifier() for part in parts):
            return ".".join(parts)
    return None


def _may_be_script(tree: ast.Module, source: bytes) -> bool:
    """Tell whether it asks for its `__name__`, or does work of its own as it loads."""
    work = [node for node in tree.body if not isinstance(node, DEFINITIONS)]
    own = {node.name for node in tree.body if isinstance(node, DEFINITIONS)}
    own |= {name for it in work if isinstance(it, ast.Assign) for name in syntax.find_assigned(it)}
    calls = (each for node in work for each in ast.walk(node) if isinstance(each, ast.Call))
    return (
        source.startswith(b"#!")
        or any(isinstance(it, ast.If) and "__name__" in syntax.find_names(it.test) for it in work)
        or any(isinstance(it, (ast.For, ast.While, ast.With)) for it in work)
        or any(isinstance(it, ast.Expr) and it in work for it in tree.body[1:][-1:])
        or any(own & syntax.find_names(call.func) for call in calls)
    )


def _find_ways(checkout: Checkout, module: PurePosixPath) -> Iterator[str]:
    """Yield the ways in which other files seem to load the module."""
    stem, folder = (re.escape(name).encode() for name in (module.stem, module.parent.name))
    alone = rb"(?m)^\s*(from|import( [\w.]+,)*) %b\b" % stem
    relative = rb"from \.%b\b|from \. import (\([^)]*|.*)\b%b\b" % (stem, stem)
    dotted = rb"\b%b(\.| import (\([^)]*|.*)\b)%b\b" % (folder, stem)
    for path, text in _read_others(checkout, module):
        is_sibling = path.parent == module.parent
        if module.name.encode() in text and _LOADS_BY_PATH.search(text):
            yield "by path"
        if (folder and re.search(dotted, text)) or (is_sibling and re.search(relative, text)):
            yield "in a package"
        if re.search(alone, text) and is_sibling:
            yield "by a sibling"
        elif re.search(alone, text) and not _is_module(checkout, path.with_name(module.stem)):
            yield "alone"


def _read_others(
    checkout: Checkout, module: PurePosixPath
) -> Iterator[tuple[PurePosixPath, bytes]]:
    siblings = (module.with_name(it.name) for it in (checkout.root / module.parent).glob("*.py"))
    walked = itertools.islice(walk_source_folders(checkout.root), MAX_FOLDERS)
    walked_outside = (pair for pair in walked if FOLDER not in pair[0].parts)
    files = (folder / name for folder, names in walked_outside for name in names)
    files = (path for path in files if path.suffix == ".py")
    for path in {*siblings, *itertools.islice(files, MAX_FILES)} - {module}:
        with ignoring(f"reading {path}", BadInput, OSError):
            if module.stem.encode() in (text := checkout.read(str(path)) or b""):
                yield path, text
