"""Questions about one Python file."""

import ast
import contextlib
import gc
import importlib.util
import re
import warnings
from collections.abc import Iterator

from kernelopt.engine.replacements.manifest import FOLDER

_KERNELBENCH_NAMES = ("Model", "get_inputs", "get_init_inputs")
# Spares parsing the many files whose only classes are autograd functions.
_MAY_DEFINE_MODULE = re.compile(r"class\s+\w+\s*(?!\(torch\.autograd\.Function\))[(\[]")
_LIBRARY_MODEL = re.compile(
    r"timm\.|torchvision\.models\.|torch\.nn\.[A-Z]|transformers\.\w*(Model|For[A-Z])"
)
_NEW_TENSOR = re.compile(r"torch\.(rand|zeros|ones|full|arange)")
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Syntax trees hold no cycles, and looking for some takes a third as long as parsing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def decode(content: bytes) -> str:
    """As Python reads it: by its BOM or coding line, with any kind of line end."""
    try:
        return importlib.util.decode_source(content)
    except (SyntaxError, ValueError, LookupError):
        return content.decode("latin-1")


def same_code(old: str, new: str) -> bool:
    """Whether they differ only in comments, docstrings, layout and our activating line."""
    return old == new or _meaning(old) == _meaning(new)


def in_kernelbench_form(source: str) -> bool:
    if not all(name in source for name in _KERNELBENCH_NAMES):
        return False
    tree = parse(source)
    if tree is None:
        # Still a target: running it is what tells the author about the syntax error.
        names = set(re.findall(r"^(?:class|def) +(\w+)", source, re.MULTILINE))
    else:
        names = set(_bound_names(tree))
    return names.issuperset(_KERNELBENCH_NAMES)


def module_classes(source: str) -> list[str]:
    """The names of the classes that appear to be `torch.nn.Module`s."""
    tree = parse(source) if "torch" in source and _MAY_DEFINE_MODULE.search(source) else None
    if tree is None:
        return []
    origins = _import_origins(tree)
    if not any(origin.partition(".")[0] == "torch" for origin in origins.values()):
        return []
    found: list[str] = []
    for node in _statements(tree):
        if isinstance(node, ast.ClassDef) and node.bases:
            bases = [_origin(base, origins) for base in node.bases]
            if _has_forward(node) or any(b.startswith("torch.nn.") or b in found for b in bases):
                found.append(node.name)
    return found


def factories(source: str) -> list[str]:
    """Functions that take nothing, and plainly return a module and its inputs."""
    tree, classes = parse(source), module_classes(source)
    origins = _import_origins(tree) if tree else {}
    return [
        node.name
        for node in (tree.body if tree else ())
        if isinstance(node, ast.FunctionDef) and _is_factory(node, classes, origins)
    ]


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
    return isinstance(node, ast.Call) and bool(pattern.match(_origin(node.func, origins)))


def parse(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as an invalid escape, in code that is not ours
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _meaning(source: str) -> list[object] | str:
    tree = parse(source)
    if tree is None:
        return source
    # By line, since the activating one also imports what it needs.
    activating = {node.lineno for node in tree.body if _activates_replacements(node)}
    tree.body = [node for node in tree.body if node.lineno not in activating]
    return meaning(tree)


def meaning(code: object) -> list[object]:
    """Of a node or a list of them. ast.dump recurses, and so fails on a long chain of operators."""
    meaning: list[object] = []
    pending = [code]
    while pending:
        value = pending.pop()
        if isinstance(value, ast.AST):
            meaning.append(type(value))
            pending += [field for _, field in ast.iter_fields(value)]
        elif isinstance(value, list):
            items = [item for item in value if not does_nothing(item)]
            meaning.append(len(items))
            pending += items
        else:
            meaning.append((type(value), value))  # 1 is not 1.0
    return meaning


def does_nothing(node: object) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Pass)


def _activates_replacements(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and any(
        isinstance(node, ast.Constant) and node.value == f"{FOLDER}/runtime.py"
        for node in ast.walk(statement)
    )


def _statements(parent: ast.AST) -> Iterator[ast.AST]:
    """Those that run on import, also under `if` and `try`."""
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, ast.expr):
            yield node
            if not isinstance(node, DEFINITIONS):
                yield from _statements(node)


def _bound_names(tree: ast.Module) -> Iterator[str]:
    yield from _import_origins(tree)
    for node in _statements(tree):
        if isinstance(node, DEFINITIONS):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))


def _import_origins(tree: ast.Module) -> dict[str, str]:
    """The dotted name that each imported name stands for."""
    origins = {}
    for node in _statements(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                origins[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            for alias in node.names:
                origins[alias.asname or alias.name] = f"{module}.{alias.name}"
    return origins


def _origin(base: ast.expr, origins: dict[str, str]) -> str:
    attributes: list[str] = []
    while isinstance(base, ast.Attribute):
        attributes.insert(0, base.attr)
        base = base.value
    name = base.id if isinstance(base, ast.Name) else ""
    return ".".join([origins.get(name, name), *attributes])


def _has_forward(node: ast.ClassDef) -> bool:
    """With `self`, unlike that of an autograd function. It gives away a base that we cannot see."""
    return any(
        isinstance(method, ast.FunctionDef)
        and method.name == "forward"
        and [argument.arg for argument in method.args.args[:1]] == ["self"]
        for method in node.body
    )
