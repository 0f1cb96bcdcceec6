"""Finds and renames the variables of a jit function, which is held as a syntax tree."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping

# Variables that only have a number, as the emitter's `v17` and `d0`, or Inductor's `tmp3`.
NUMBERED = re.compile(r"(v|d|tmp)\d+")
_IMPURE = re.compile(r"atomic|store|assert|print|barrier|asm|rand")


def find_names(node: ast.AST) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name)]


def count_reads(node: ast.AST) -> Counter[str]:
    updated = (each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign))
    read = (name for name in find_names(node) if isinstance(name.ctx, ast.Load))
    return Counter(name.id for name in (*read, *updated) if isinstance(name, ast.Name))


def count_writes(function: ast.FunctionDef) -> Counter[str]:
    written = (name.id for name in find_names(function) if isinstance(name.ctx, ast.Store))
    return Counter([*written, *(parameter.arg for parameter in function.args.args)])


def find_blocks(node: ast.AST) -> Iterator[tuple[list[ast.stmt], int]]:
    """Yield each list of statements within the node, and how deeply it is nested."""
    for field in ("body", "orelse"):
        if block := getattr(node, field, None):
            yield block, 1
            for statement in block:
                yield from ((inner, depth + 1) for inner, depth in find_blocks(statement))


def get_target(statement: ast.AST) -> str:
    """Return the variable that `name = …` assigns, or an empty string for any other statement."""
    match statement:
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name
    return ""


def is_dead(statement: ast.stmt, reads: Mapping[str, int]) -> bool:
    """Tell whether the statement only computes a variable that nothing reads."""
    match statement:
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if not reads[name]:
            calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
            return all(
                isinstance(callee, ast.Attribute) and not _IMPURE.search(callee.attr)
                for callee in calls
                if ast.unparse(callee) != "float"
            )
    return False


def rename(node: ast.AST, names: Mapping[str, str]) -> None:
    for name in find_names(node):
        name.id = names.get(name.id, name.id)
