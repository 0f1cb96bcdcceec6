"""Finds functions and launches in a user's file. The worker uses it too, so both count alike."""

import ast
import re
from collections.abc import Iterator

# Calls that read a size or convert a number, so that a guard may make them a second time.
PURE_CALLS = {
    *("abs", "bool", "cdiv", "dim", "element_size", "float", "int", "is_contiguous"),
    *("len", "max", "min", "next_power_of_2", "numel", "size", "stride", "tuple"),
}
GUARD, PIN, SIZE = "_kernelopt_is_tuned_for", "_kernelopt_pin", "_kernelopt_size"
# The first release's guard has no fingerprint. Its name got a number if it was taken.
_GUARDS = re.compile(rf"{GUARD}|_is_tuned_for(_\d+)?")
_SIDE_EFFECTS = (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom, ast.GeneratorExp, ast.Lambda)


def find_functions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, ast.FunctionDef]]:
    """Yield the qualified name and the node of each function that is not inside another."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef):
            yield prefix + child.name, child
        elif isinstance(child, ast.ClassDef):
            yield from find_functions(child, f"{prefix}{child.name}.")
        elif isinstance(child, (ast.If, ast.Try, ast.ExceptHandler, ast.With)):
            yield from find_functions(child, prefix)


def find_function(tree: ast.Module, name: str) -> ast.FunctionDef | None:
    """Return the function with this qualified name, or None unless there is exactly one."""
    found = [node for qualified, node in find_functions(tree) if qualified == name]
    return found[0] if len(found) == 1 else None


def first_line(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def find_launches(node: ast.AST) -> list[ast.Call]:
    """Return each `kernel[grid](…)` in source order. No edit adds or removes one."""
    calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
    found = [call for call in calls if isinstance(call.func, ast.Subscript)]
    return sorted(found, key=lambda call: (call.lineno, call.col_offset))


def split_launch(launch: ast.Call) -> tuple[ast.expr, ast.expr]:
    """Return the `kernel` and the `grid` of `kernel[grid](…)`."""
    assert isinstance(launch.func, ast.Subscript)
    return launch.func.value, launch.func.slice


def callee_name(call: ast.Call) -> str:
    """Return the last part of the called name, which is the same under any import."""
    return ast.unparse(call.func).rpartition(".")[2]


def find_names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def find_definitely_assigned(launcher: ast.FunctionDef, launch: ast.Call) -> set[str]:
    """Return the variables that have a value at the launch, whichever branches led to it."""
    found = {node.arg for node in ast.walk(launcher.args) if isinstance(node, ast.arg)}
    blocks = (value for node in ast.walk(launcher) for _, value in ast.iter_fields(node))
    for block in (value for value in blocks if isinstance(value, list)):
        statements = [node for node in block if isinstance(node, ast.stmt)]
        if any(launch in ast.walk(statement) for statement in statements):
            for statement in (each for each in statements if each.lineno < launch.lineno):
                if isinstance(statement, ast.Assign):
                    found.update(*map(find_assigned, statement.targets))
    return found


def count_bindings(launcher: ast.FunctionDef, name: str) -> int:
    nodes = [node for statement in launcher.body for node in ast.walk(statement)]
    defined = [node.name for node in nodes if isinstance(node, ast.FunctionDef)]
    return [*defined, *find_assigned(launcher)].count(name)


def find_assigned(node: ast.AST) -> list[str]:
    found = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return [name.id for name in found if isinstance(name.ctx, ast.Store)]


def is_guard(name: str) -> bool:
    """Tell whether a function of this name decides if a Triton launch takes an edit."""
    return bool(_GUARDS.fullmatch(name))


def find_guard_flags(launcher: ast.AST) -> set[str]:
    """Return the variables that hold the results of earlier edits' guards."""
    found = set()
    for node in ast.walk(launcher):
        match node:
            case ast.Assign([ast.Name(flag)], ast.Call(ast.Name(name))) if is_guard(name):
                found.add(flag)
    return found


def strip_edits(expression: ast.expr, flags: set[str]) -> ast.expr:
    """Return a part of a launch as its author wrote it, without `… if tuned else`."""
    while isinstance(expression, ast.IfExp) and ast.unparse(expression.test) in flags:
        expression = expression.orelse
    return expression


def is_pure(expression: ast.expr) -> bool:
    """Tell whether evaluating the expression twice is cheap and has no side effects."""
    return not any(
        isinstance(node, _SIDE_EFFECTS)
        or (isinstance(node, ast.Call) and callee_name(node) not in PURE_CALLS)
        for node in ast.walk(expression)
    )
