"""Static analysis of one Python file. Files are bytes, so that Python's parser decodes them."""

import ast
import contextlib
import gc
import logging
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from kernelopt.engine.replacements.activation import is_activation

Dotted = tuple[str, ...]  # `a.b.c` is `("a", "b", "c")`

STAR = "*"  # the name that `from … import *` is filed under
_KERNELBENCH_NAMES = ("Model", "get_inputs", "get_init_inputs")
# This avoids parsing the many files whose only classes are autograd functions.
_MAY_DEFINE_MODULE = re.compile(rb"class\s+[^\s(\[:]+\s*(?!\(torch\.autograd\.Function\))[(\[]")
_LIBRARY_MODEL = re.compile(
    r"timm\.|torchvision\.models\.|torch\.nn\.[A-Z]|transformers\.\w*(Model|For[A-Z])"
)
_NEW_TENSOR = re.compile(r"torch\.(rand|zeros|ones|full|arange)")
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Import:
    """This imports `member` from `module`. `level` counts the dots of a relative import."""

    level: int
    module: Dotted
    member: Dotted = ()


@contextlib.contextmanager
def pause_gc() -> Iterator[None]:
    """Turn the garbage collector off, since ASTs hold no cycles and it slows parsing by a third."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_same_code(old: bytes, new: bytes) -> bool:
    """Return whether files differ only in comments, docstrings, layout or the activating line."""
    return old == new or _normalize_file(old) == _normalize_file(new)


def is_kernelbench(source: bytes) -> bool:
    if not all(name.encode() in source for name in _KERNELBENCH_NAMES):
        return False
    tree = parse(source)
    if tree is None:
        # Still a target: running it is what tells the author about the syntax error.
        names = re.findall(rb"^(?:class|def) +(\w+)", source, re.MULTILINE)
        return set(map(bytes.decode, names)).issuperset(_KERNELBENCH_NAMES)
    return set(_list_bound_names(tree)).issuperset(_KERNELBENCH_NAMES)


def find_module_classes(source: bytes) -> list[str]:
    """Return the names of the classes that appear to be `torch.nn.Module`s."""
    tree = parse(source) if b"torch" in source and _MAY_DEFINE_MODULE.search(source) else None
    if tree is None:
        return []
    origins = _map_imports(tree)
    if not any(origin.partition(".")[0] == "torch" for origin in origins.values()):
        return []
    found: list[str] = []
    for node in _walk_statements(tree):
        if isinstance(node, ast.ClassDef) and node.bases:
            bases = [_qualify(base, origins) for base in node.bases]
            if _has_forward(node) or any(b.startswith("torch.nn.") or b in found for b in bases):
                found.append(node.name)
    return found


def find_factories(source: bytes) -> list[str]:
    """Return the functions that need no argument, and plainly return a module and its inputs."""
    if (tree := parse(source)) is None:
        return []
    classes, origins = find_module_classes(source), _map_imports(tree)
    functions = (node for node in tree.body if isinstance(node, ast.FunctionDef))
    return [function.name for function in functions if _is_factory(function, classes, origins)]


def _is_factory(function: ast.FunctionDef, classes: list[str], origins: dict[str, str]) -> bool:
    parameters = function.args
    required = len(parameters.posonlyargs + parameters.args) - len(parameters.defaults)
    if required or None in parameters.kw_defaults:
        return False
    assigned: dict[str, ast.expr] = {}
    for statement in function.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                assigned[name] = value
            case ast.Return(value=ast.Tuple(elts=[_, _] as pair)):
                module, inputs = (assigned.get(getattr(part, "id", ""), part) for part in pair)
                builds = any(
                    getattr(node, "id", None) in classes or _calls(_LIBRARY_MODEL, node, origins)
                    for node in ast.walk(module)
                )
                is_listed = isinstance(inputs, (ast.List, ast.Tuple, ast.ListComp, ast.Dict))
                return builds and (is_listed or _calls(_NEW_TENSOR, inputs, origins))
    return False


def _calls(pattern: re.Pattern[str], node: ast.AST, origins: dict[str, str]) -> bool:
    return isinstance(node, ast.Call) and bool(pattern.match(_qualify(node.func, origins)))


def parse(source: bytes) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as an invalid escape in the user's code
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        log.debug("skipped a file that does not parse: %r", error)
        return None


def _normalize_file(source: bytes) -> list[object] | bytes:
    tree = parse(source)
    if tree is None:
        return source
    tree.body = [node for node in tree.body if not is_activation(node)]
    return normalize(tree)


def normalize(code: object) -> list[object]:
    """Flatten AST nodes for comparison. `ast.dump` would overflow on a long chain of operators."""
    tokens: list[object] = []
    pending = [code]
    while pending:
        value = pending.pop()
        if isinstance(value, ast.AST):
            tokens.append(type(value))
            pending += [field for _, field in ast.iter_fields(value)]
        elif isinstance(value, list):
            items = [item for item in value if not is_no_op(item)]
            tokens.append(len(items))
            pending += items
        else:
            tokens.append((type(value), value))  # 1 is not 1.0
    return tokens


def is_no_op(node: object) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Pass)


def _walk_statements(parent: ast.AST) -> Iterator[ast.AST]:
    """Yield the statements that run on import, including those under `if` and `try`."""
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, ast.expr):
            yield node
            if not isinstance(node, DEFINITIONS):
                yield from _walk_statements(node)


def _list_bound_names(tree: ast.Module) -> Iterator[str]:
    yield from _map_imports(tree)
    for node in _walk_statements(tree):
        if isinstance(node, DEFINITIONS):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))


def read_imports(statement: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Import]]:
    """Yield each name that the statement binds, with what it imports."""
    for alias in statement.names:
        parts = tuple(alias.name.split("."))
        if isinstance(statement, ast.Import):
            yield alias.asname or parts[0], Import(0, parts if alias.asname else parts[:1])
        else:
            module = tuple(statement.module.split(".")) if statement.module else ()
            member = () if alias.name == STAR else parts
            yield alias.asname or alias.name, Import(statement.level, module, member)


def _map_imports(tree: ast.Module) -> dict[str, str]:
    """Return the dotted name that each imported name stands for."""
    return {
        name: "." * what.level + ".".join(what.module + what.member)
        for node in _walk_statements(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name, what in read_imports(node)
    }


def read_dotted(node: ast.expr) -> Dotted:
    parts: Dotted = ()
    while isinstance(node, ast.Attribute):
        parts, node = (node.attr, *parts), node.value
    return (node.id, *parts) if isinstance(node, ast.Name) else ()


def _qualify(node: ast.expr, origins: dict[str, str]) -> str:
    name, *attributes = read_dotted(node) or ("",)
    return ".".join([origins.get(name, name), *attributes])


def _has_forward(node: ast.ClassDef) -> bool:
    """Return whether it has `forward(self)`, which reveals a module whose base is imported."""
    return any(
        isinstance(method, ast.FunctionDef)
        and method.name == "forward"
        and [argument.arg for argument in method.args.args[:1]] == ["self"]
        for method in node.body
    )
