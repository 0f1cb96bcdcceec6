"""Small, plausible mistakes in the source of a kernel that Inductor wrote."""

import ast
import copy
import re
from dataclasses import dataclass

KINDS = ("operator", "constant", "mask", "index", "dtype", "statement")

OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult}
INDEX_OPERATORS = {ast.Mod: ast.FloorDiv, ast.FloorDiv: ast.Mod}
COMPARISONS = {ast.Lt: ast.LtE, ast.GtE: ast.Gt, ast.Gt: ast.Lt, ast.Eq: ast.NotEq}
FUNCTIONS = {
    "maximum": "minimum",
    "max2": "min2",
    "exp": "exp2",
    "log": "log2",
    "rsqrt": "sqrt",
    "erf": "tanh",
    "sum": "max",
    "maximum_with_index": "minimum_with_index",
}


@dataclass(frozen=True)
class Mutant:
    kind: str
    before: str  # the statement
    after: str
    source: str


def mutants(source):
    tree = ast.parse(source)
    statements = [node for node in ast.walk(tree) if isinstance(node, (ast.Assign, ast.Expr))]
    for statement in statements:
        original = statement.value
        before = ast.unparse(statement)
        for kind, value in _changes(statement):
            statement.value = value
            yield Mutant(kind, before, ast.unparse(statement), ast.unparse(tree))
        statement.value = original


def _expression(text):
    return ast.parse(text, mode="eval").body


def _changes(statement):
    value, text = statement.value, ast.unparse(statement)
    is_index = not re.match(r"\(?_?tmp", text) or text.count("tl.load(") > 0
    for position, node in enumerate(ast.walk(value)):
        for kind, replacement in _replacements(node, is_index):
            yield kind, _with(value, position, replacement)
    if isinstance(statement, ast.Expr):
        yield "statement", ast.Constant(None)
    elif re.match(r"_?tmp\w+ = ", text) and "tl.load(" not in text:
        for operand in sorted(set(re.findall(r"\b_?tmp\w+", ast.unparse(value))))[:2]:
            if operand != ast.unparse(value):
                yield "statement", _expression(operand)  # as if the operation were left out


def _with(value, position, replacement):
    value = copy.deepcopy(value)
    target = list(ast.walk(value))[position]

    class Replace(ast.NodeTransformer):
        def visit(self, node):
            return replacement if node is target else self.generic_visit(node)

    return Replace().visit(value)


def _replacements(node, is_index):
    text = ast.unparse(node)
    match node:
        case ast.BinOp(op=ast.BitAnd()):
            yield from (("mask", side) for side in (node.left, node.right))
        case ast.BinOp(op=op) if type(op) in INDEX_OPERATORS:
            yield "index", ast.BinOp(node.left, INDEX_OPERATORS[type(op)](), node.right)
        case ast.BinOp(op=op) if type(op) in OPERATORS and not is_index:
            yield "operator", ast.BinOp(node.left, OPERATORS[type(op)](), node.right)
        case ast.BinOp(op=ast.Mult(), left=ast.Constant(value=int(stride))):
            yield "index", ast.BinOp(ast.Constant(stride - 1), ast.Mult(), node.right)
        case ast.BinOp(op=ast.Add(), left=ast.Name(id=name)) if "_ptr" in name:
            yield from (("index", _expression(f"{text} {sign} 1")) for sign in "+-")
        case ast.Compare(ops=[op]) if type(op) in COMPARISONS:
            changed = ast.Compare(node.left, [COMPARISONS[type(op)]()], node.comparators)
            yield "mask" if is_index else "operator", changed
        case ast.Attribute(attr=name) if name in FUNCTIONS:
            yield "operator", ast.Attribute(node.value, FUNCTIONS[name])
        case ast.Constant(value=float(number)) if not is_index:
            for other in (number * 1.01, number * 2) if number else (1e-2, 1.0):
                yield "constant", ast.Constant(other)
        case ast.Call(func=ast.Name(id="float")) if not is_index:
            yield "constant", ast.Constant(0.0)
        case ast.Call() if text.startswith("tl.load("):
            for narrow in ("float16", "bfloat16"):
                yield "dtype", _expression(f"{text}.to(tl.{narrow}).to(tl.float32)")
        case ast.Name(id="xindex" | "r0_index" | "yindex"):
            yield "dtype", _expression(f"{text}.to(tl.int8).to(tl.int32)")
