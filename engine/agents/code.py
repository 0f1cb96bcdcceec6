"""Reads a draft's Python, without ever running it."""

import ast
import math

from kernelopt.engine.core import syntax
from kernelopt.engine.core.plan import evaluate
from kernelopt.engine.gates import allowlist
from kernelopt.engine.gates.verdicts import Refusal

MAX_DEPTH = 100  # the gates walk a tree by recursion
MAX_INTEGER_BITS = 128  # Python refuses to print an integer of thousands of digits
SUPPLIED = {line.split()[-1] for line in allowlist.KERNEL_IMPORTS}

Literal = int | float | bool | str | None


def parse(code: str) -> ast.Module:
    """Parse a draft, or raise `Refusal` for hidden characters, deep nesting or a huge number."""
    if hidden := next((c for c in code if not c.isprintable() and c not in "\t\r\n"), None):
        raise Refusal("allowlist", f"it holds {hidden!a}, which a reviewer could not see")
    too_deep = Refusal("compile", "an expression is nested too deeply")
    try:
        tree = allowlist.parse(code)
    except (RecursionError, MemoryError):
        raise too_deep from None
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise too_deep
    values = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    if any(isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS for value in values):
        raise Refusal("compile", f"an integer has over {MAX_INTEGER_BITS} bits")
    return tree


def is_usual_preamble(node: ast.stmt) -> bool:
    """Tell whether this is a docstring or an import of supplied names. Both are dropped."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        return all((alias.asname or alias.name) in SUPPLIED for alias in node.names)
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def extract_source(code: str, node: ast.stmt) -> str:
    """Return a statement with its decorators and comments. `code` must have normal newlines."""
    return "\n".join(code.split("\n")[syntax.first_line(node) - 1 : node.end_lineno])


def normalize_newlines(code: str) -> str:
    return code.replace("\r\n", "\n").replace("\r", "\n")


def read_literal(node: ast.expr) -> Literal:
    """Return a constant's value, or raise ValueError if it is no constant or is too large."""
    match node:
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            value: Literal = -number
        case ast.Constant(value=int() | float() | str() | None as constant):
            value = constant
        case _:
            raise ValueError("it is not a plain value")
    if isinstance(value, (int, float)) and not -math.ldexp(1, 128) < value < math.ldexp(1, 128):
        raise ValueError("it is too large")
    return value


def read_configuration(call: ast.Call) -> tuple[dict[str, int], tuple[int, ...] | None]:
    """Return the settings of a `configure(…)`, and its grid if it has one."""
    nodes = {keyword.arg or "**": keyword.value for keyword in call.keywords}
    grid, settings = nodes.pop("grid", None), dict[str, int]()

    def number(node: ast.expr) -> int:
        value = evaluate(ast.unparse(node).replace("triton.cdiv", "cdiv"), settings)
        if abs(value) >= 2**63:
            raise ValueError("it is too large")
        return value

    try:
        for name, node in nodes.items():
            settings[name] = number(node)
        axes = grid.elts if isinstance(grid, ast.Tuple) else [grid] if grid else []
        return settings, tuple(map(number, axes)) or None
    except ValueError as error:
        raise refuse(call, error) from None


def refuse(node: ast.AST, why: object) -> Refusal:
    return Refusal("contract", f"`{ast.unparse(node):.120}`: {why}")
