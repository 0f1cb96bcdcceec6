"""Loads a user's module, and other versions of its file beside it, in one process."""

import ast
import functools
import sys
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from kernelopt.engine.core import syntax
from kernelopt.engine.core.protocol import ImportContext
from kernelopt.engine.worker.system.frames import parse_file
from kernelopt.engine.worker.system.sources import import_file, write_kernel_file

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)
# The last is how the line that activates replacements begins.
_SETTINGS = ("sys.path.", "os.environ", "torch.set_", "torch.backends.", "[__import__(")


def load(root: Path, path: str, home: ImportContext) -> ModuleType:
    for folder in reversed(home.import_path):
        if str(root / folder) not in sys.path:
            sys.path.insert(0, str(root / folder))
    return (_load_script if path == home.script else import_file)(root / path, root)


def write_version(module: ModuleType, source: str | None, folder: Path) -> Path:
    """Return a file that holds `source`, which is the module's own file unless that differs."""
    file = Path(module.__file__ or "")
    is_same = source is None or source.encode() == file.read_bytes()
    return file if is_same else write_kernel_file(folder, source or "")


@functools.cache
def _load_script(file: Path, root: Path) -> ModuleType:
    """Load a script's definitions, without the work that it does when it is run."""
    body = [
        node
        for node in parse_file(str(file)).body
        if not (isinstance(node, ast.If) and "__name__" in syntax.find_names(node.test))
    ]
    kept = [node for node in body if any(isinstance(n, _DEFINITIONS) for n in ast.walk(node))]
    kept += [node for node in body if ast.unparse(node).startswith(_SETTINGS)]
    while True:
        needed = {name for node in kept for name in _globals_read(node)}
        unused = (node for node in body if node not in kept)
        if not (added := [node for node in unused if needed & {*syntax.find_assigned(node)}]):
            break
        kept += added
    name = f"_script_{len(sys.modules)}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(file)
    module.__package__ = ".".join(file.parent.relative_to(root).parts)
    sys.dont_write_bytecode = True
    _execute([node for node in body if node in kept], file, vars(module))
    return module


def _globals_read(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return {node.id}
    read = {name for child in ast.iter_child_nodes(node) for name in _globals_read(child)}
    if isinstance(node, ast.FunctionDef):
        parameters = (each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg))
        read -= {*syntax.find_assigned(node), *parameters}
    return read


def build_namespace(module: ModuleType, file: Path, without: str = "") -> dict[str, Any]:
    """Return the module's globals as `file` would leave them. Only what differs is run again.

    The definition named `without` is not, since its decorators may register it somewhere.
    """
    if str(file) == module.__file__:
        return vars(module)
    known = _dump_statements(str(module.__file__))
    changed: list[ast.stmt] = []
    redefined: set[str] = set()
    for node in parse_file(str(file)).body:
        wraps_changed = isinstance(node, ast.Assign) and syntax.find_names(node.value) & redefined
        if (ast.dump(node) not in known or wraps_changed) and getattr(node, "name", 0) != without:
            changed.append(node)
            redefined.update(syntax.find_assigned(node) if isinstance(node, ast.Assign) else ())
            redefined |= {name for name, _ in syntax.find_functions(ast.Module([node], []))}
    scope = dict(vars(module))
    _execute(changed, file, scope)
    return scope


@functools.cache
def _dump_statements(file: str) -> frozenset[str]:
    return frozenset(map(ast.dump, parse_file(file).body))


def _execute(statements: list[ast.stmt], file: Path, scope: dict[str, Any]) -> None:
    futures = [n for n in parse_file(str(file)).body if getattr(n, "module", "") == "__future__"]
    body = [*futures, *(node for node in statements if node not in futures)]
    exec(compile(ast.Module(body, []), str(file), "exec", dont_inherit=True), scope)


def load_undecorated(module: ModuleType, file: Path, name: str) -> FunctionType:
    """Return a function without its decorators, since its arguments were recorded inside them."""
    node = syntax.find_function(parse_file(str(file)), name)
    assert node, f"{file} does not define {name} once"
    pending = [compile(parse_file(str(file)), str(file), "exec", dont_inherit=True)]
    wanted = (node.name, syntax.first_line(node))
    while ((code := pending.pop()).co_name, code.co_firstlineno) != wanted:
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
    return FunctionType(code, build_namespace(module, file, without=name.partition(".")[0]))
