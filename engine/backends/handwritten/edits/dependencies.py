"""Finds the statements that a piece of code depends on, in any of a checkout's files."""

import ast
from collections.abc import Iterable, Iterator

from kernelopt.engine.backends.handwritten.edits import imports
from kernelopt.engine.backends.handwritten.edits.imports import Dotted, Read, Reference
from kernelopt.engine.core import syntax


def find_closure(
    read: Read, start: Iterable[Reference], *, into_launchers: bool = True
) -> dict[str, set[ast.AST]]:
    """Return the top-level statements behind these names and all that those use, by file."""
    found: dict[str, set[ast.AST]] = {}
    pending, seen = list(start), set[Reference]()
    while pending:
        path, name = reference = pending.pop()
        if reference in seen:
            continue
        seen.add(reference)
        statements, own = imports.read_statements(read, path), found.setdefault(path, set())
        pending += imports.find_origins(read, path, statements, name)
        own.update(_imports_of(name[0], statements))
        if not any(name[0] in _bound(node) for node in statements):
            continue
        for node in (each for each in statements if name[0] in _written(each)):
            for part in {node} - own if into_launchers else {*_without_launchers(node)} - own:
                own.add(part)
                pending += resolve_names(read, path, part, _reads(part))
    return found


def resolve_names(
    read: Read, path: str, scope: ast.AST, names: Iterable[Dotted]
) -> list[Reference]:
    """Return where to look for names that `scope` reads. It may have imports of its own."""
    inner = [node for node in ast.walk(scope) if isinstance(node, (ast.Import, ast.ImportFrom))]
    return [
        reference
        for name in names
        for reference in ((path, name), *imports.find_origins(read, path, inner, name))
    ]


def find_launch_globals(launcher: ast.FunctionDef) -> set[Dotted]:
    """Return the global names in a function's launches, and in the functions that it defines."""
    inner = (node for statement in launcher.body for node in ast.walk(statement))
    nested = (node for node in inner if isinstance(node, (ast.Lambda, ast.FunctionDef)))
    names = (name for node in (*syntax.find_launches(launcher), *nested) for name in _reads(node))
    return _global(names, launcher)


def find_argument_globals(launcher: ast.FunctionDef, launch: ast.Call, owner: str) -> set[Dotted]:
    """Return the global names that a launch's arguments and grid are computed from.

    `owner` is the class of a method, and counts where they come from `self` or `cls`.
    """
    callee, grid = syntax.split_launch(launch)
    names = {name for node in (grid, *launch.args, *launch.keywords) for name in _reads(node)}
    names |= _reads(callee) - _global(_reads(callee), launcher)
    earlier = [step for step in _steps(launcher, set()) if step[0].lineno < launch.lineno]
    variables = _locals(launcher)
    while True:
        wanted = {name[0] for name in names} & variables
        added = {name for node, reads in earlier if _written(node) & wanted for name in reads}
        if added <= names:
            own = {(owner,)} if wanted & {"self", "cls"} else set()
            return _global(names, launcher) | _reads(launcher.args) | own
        names |= added


def _steps(block: ast.AST, conditions: set[Dotted]) -> Iterator[tuple[ast.stmt, set[Dotted]]]:
    """Yield each statement with what it reads, and what decides whether it runs."""
    for node in ast.iter_child_nodes(block):
        if isinstance(node, (ast.If, ast.While)):
            yield from _steps(node, conditions | _reads(node.test))
        elif isinstance(node, (ast.Try, ast.ExceptHandler, ast.With)):
            yield from _steps(node, conditions)
        elif isinstance(node, ast.stmt):
            yield node, conditions | _reads(node)


def _imports_of(name: str, statements: Iterable[ast.stmt]) -> Iterator[ast.ImportFrom]:
    """Yield each `from … import` that binds the name, without the others on its line."""
    for node in (each for each in statements if isinstance(each, ast.ImportFrom)):
        for alias in (each for each in node.names if (each.asname or each.name) == name):
            yield ast.ImportFrom(node.module, [alias], node.level)


def _without_launchers(node: ast.stmt) -> Iterator[ast.AST]:
    """Yield the statement's parts but launching functions, whose own edits change no result."""
    parts = node.body if isinstance(node, ast.ClassDef) and syntax.find_launches(node) else [node]
    return (p for p in parts if not (isinstance(p, ast.FunctionDef) and syntax.find_launches(p)))


def _bound(node: ast.stmt) -> set[str]:
    is_named = isinstance(node, (ast.FunctionDef, ast.ClassDef))
    return {getattr(node, "name", "")} if is_named else set(syntax.find_assigned(node))


def _written(node: ast.stmt) -> set[str]:
    """Return the names that it binds, or changes as `table[key] = …` or `table.update(…)` does."""
    match node:
        case ast.Assign(targets=[target]) | ast.AugAssign(target) | ast.Expr(ast.Call(target)):
            while isinstance(target, (ast.Attribute, ast.Subscript)):
                if isinstance(target := target.value, ast.Name):
                    return {target.id}
    return _bound(node)


def _locals(function: ast.FunctionDef | ast.Lambda) -> set[str]:
    nodes = [node for node in ast.walk(function) if node is not function]
    parameters = (node.arg for node in nodes if isinstance(node, ast.arg))
    defined = (node.name for node in nodes if isinstance(node, ast.FunctionDef))
    declared = (name for node in nodes if isinstance(node, ast.Global) for name in node.names)
    return {*parameters, *defined, *syntax.find_assigned(function)} - {*declared}


def _global(names: Iterable[Dotted], function: ast.FunctionDef | ast.Lambda) -> set[Dotted]:
    variables = _locals(function)
    return {name for name in names if name[0] not in variables}


def _reads(node: ast.AST) -> set[Dotted]:
    """Return the dotted names that it takes from outside. kernelopt's own guards do not count."""
    match node:
        case ast.Call(func=ast.Name(id=syntax.GUARD | syntax.PIN)):
            return set()
        case ast.Name(id=name):
            return {(name,)}
        case ast.Attribute() if ast.unparse(node).replace(".", "_").isidentifier():
            return {tuple(ast.unparse(node).split("."))}
    names = {name for child in ast.iter_child_nodes(node) for name in _reads(child)}
    if not isinstance(node, (ast.FunctionDef, ast.Lambda)):
        return names
    outside = (*getattr(node, "decorator_list", ()), node.args)  # these see no local variable
    return _global(names, node).union(*map(_reads, outside))
