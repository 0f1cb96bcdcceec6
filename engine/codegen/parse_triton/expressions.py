"""Evaluates the elementwise expressions, indices and loads of a Triton kernel on symbols."""

import ast
import copy
import re
from typing import Any

from kernelopt.engine.codegen.ir import Axis, Index, Store, require, values
from kernelopt.engine.codegen.ir.operators import FP32, Operator
from kernelopt.engine.codegen.ir.values import TRUE, Gather, IndexExpr, Load, Value, op
from kernelopt.engine.core.plan import Step

ELEMENTWISE = re.compile(
    r"(libdevice|tl_math)\.\w+|triton_helpers\.(div_floor_integer|remainder_integer|div_rn)"
    r"|tl\.(where|abs|sigmoid|sqrt|sqrt_rn|div_rn|rsqrt|exp|exp2|log|log2|fma|maximum|minimum)"
)
# The hardware has one instruction for these. Only the sign of a zero can differ.
MIN_MAX = {"triton_helpers.maximum": Operator.MAX, "triton_helpers.minimum": Operator.MIN}
# From torch 2.14 on, Inductor writes those helpers out.
HELPERS = {"tl.maximum": "triton_helpers.maximum", "tl.minimum": "triton_helpers.minimum"}
NAMESPACES = ("float", "tl", "libdevice", "tl_math", "triton_helpers")
CAST = re.compile(r"\{0\}\.to\((tl\.\w+)\)")


class ExpressionReader:
    """This reader evaluates an expression to an Index or a Value, or else to None."""

    def __init__(self, function: ast.FunctionDef, step: Step, label: str) -> None:
        text = ast.unparse(function)
        require(not re.search(r"[{}]", text), "braces would be taken for an operation's arguments")
        self._pointers = {a.name: a.value for a in step.arguments if a.is_pointer}
        sizes = {a.name: a.value for a in step.arguments if not a.is_pointer}
        sizes |= {name: str(size) for name, size in step.constants.items() if "numel" in name}
        is_static = (re.fullmatch(r"([xyz]|r0_)numel", n) and s.isdigit() for n, s in sizes.items())
        require(all(is_static), "its sizes are dynamic")
        require("0" not in sizes.values(), "it is empty")
        prefixes = {name.removesuffix("numel"): int(size) for name, size in sizes.items()}
        axes = {prefix: Axis(f"{label}{prefix[0]}", size) for prefix, size in prefixes.items()}
        self._given: dict[str, Any] = {f"{prefix}mask": TRUE for prefix in axes}
        self._given |= {f"{prefix}index": axis.index for prefix, axis in axes.items()}
        self._names = dict(self._given)
        self._row = axes.get("r0_", Axis("", 1))
        is_wide = re.search(r"program_id\(\d\)+\.to\(tl\.int64", text)
        self._index_type = "tl.int64" if is_wide else "tl.int32"
        self._known: dict[ast.expr, Any] = {}  # nested expressions are asked for many times over
        self.checks: dict[Value, Value] = {}  # what is asserted of each indirect index
        self.unused_checks: set[Value] = set()  # those indices, until a load takes them over
        self.stores: dict[str, Store] = {}

    def _read_address(self, node: ast.expr) -> tuple[str, Index, list[Value | None]]:
        """Return the pointer, the sum of the terms that are indices, and the other terms."""
        base, *terms = _split_sum(node)
        require(ast.unparse(base) in self._pointers, "an address starts with no pointer")
        indices = {term: _get_index(self.read(term)) for term in terms}
        others = [self.read_value(term) for term in terms if not indices[term]]
        index = sum(filter(None, indices.values()), Index())
        return self._pointers[ast.unparse(base)], index, others

    def _read_mask(self, node: ast.expr) -> Value | None:
        return TRUE if ast.unparse(node) == "None" else self.read_value(node)

    def read_value(self, node: ast.expr) -> Value | None:
        found = self.read(node)
        found = IndexExpr(found, self._index_type) if isinstance(found, Index) else found
        return found if isinstance(found, Value) else None

    def read(self, node: ast.expr) -> Any:
        if node not in self._known:
            self._known[node] = self._evaluate(node)
        return self._known[node]

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(id=name):
                return self._names.get(name)
            case ast.Subscript(value=value, slice=index) if "None" in ast.unparse(index):
                return self.read(value)
            case ast.Call():
                callee, arguments = ast.unparse(node.func), node.args
                if callee in HELPERS and ast.unparse(arguments[-1]) == "tl.PropagateNan.ALL":
                    callee, arguments = HELPERS[callee], arguments[:2]
                return self._read_call(node, callee, arguments)
        if _is_literal(node):
            text = ast.unparse(node)
            is_integer = re.fullmatch(r"-?\d+", text)
            return Index((), int(text)) if is_integer else op(Operator.LITERAL, literal=text)
        if extreme := _match_min_max(node):
            is_min, (one, other) = extreme[0], map(self.read, extreme[1:])
            if isinstance(one, Index) and isinstance(other, Index):
                if is_min:
                    return one - (one - other).positive_part
                return one + (other - one).positive_part
        if isinstance(node, ast.BinOp):
            left, right = self.read(node.left), self.read(node.right)
            if result := _compute_index(node.op, left, right):
                return result
        if isinstance(node, ast.Compare) and (condition := self._read_comparison(node)):
            return condition
        is_operator = isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare))
        return self._read_elementwise(node) if is_operator else None

    def _read_comparison(self, node: ast.Compare) -> Value | None:
        left, right = _get_index(self.read(node.left)), _get_index(self.read(node.comparators[0]))
        if left is None or right is None:
            return None
        margin = {
            ast.GtE: left - right,
            ast.Gt: left - right - 1,
            ast.LtE: right - left,
            ast.Lt: right - left - 1,
        }.get(type(node.ops[0]))
        return values.not_negative(margin) if margin else None

    def _read_call(self, node: ast.Call, callee: str, arguments: list[ast.expr]) -> Any:
        if callee in ("tl.full", "tl.zeros"):
            return self._read_constant(node, callee)
        if callee == "tl.broadcast_to":
            return self.read(arguments[0])
        if callee == "tl.load":
            return self._read_load(node)
        if callee == "tl.where" and self.read(arguments[0]) is TRUE:
            return self.read(arguments[1])
        if callee == "tl.where" and ast.unparse(arguments[0]) == "roffset > 0":
            return self.read(arguments[2])  # a scan's first block stands for the whole row
        if callee in MIN_MAX:
            left, right = map(self.read_value, arguments)
            return left and right and op(MIN_MAX[callee], left, right)
        if isinstance(node.func, ast.Attribute) and node.func.attr in ("to", "broadcast_to"):
            return self._read_method(node, node.func)
        if _is_literal(node):
            return op(Operator.LITERAL, literal=ast.unparse(node))
        return self._read_elementwise(node) if ELEMENTWISE.fullmatch(callee) else None

    def _read_constant(self, node: ast.Call, callee: str) -> Value | None:
        fill = "0" if callee == "tl.zeros" else ast.unparse(node.args[1])
        dtype = ast.unparse(node.args[-1])
        if dtype in ("tl.int32", "tl.int64") and re.fullmatch(r"-?\d+", fill):
            return IndexExpr(Index((), int(fill)), dtype)
        if len(node.args) < 2 or (callee == "tl.full" and not _is_literal(node.args[1])):
            return None
        if dtype.endswith(".dtype"):
            like = self._names.get(dtype.removesuffix(".dtype"))
            return op(Operator.FULL_LIKE, like, literal=fill) if isinstance(like, Value) else None
        return op(Operator.FULL, dtype=dtype, literal=fill)

    def _read_method(self, node: ast.Call, method: ast.Attribute) -> Any:
        target, dtype = self.read(method.value), ast.unparse(node.args[0])
        if method.attr == "broadcast_to":
            return target
        if isinstance(target, Index) and dtype in (self._index_type, "tl.int64"):
            return IndexExpr(target, dtype)
        if isinstance(target, IndexExpr) and dtype == "tl.int64":
            return IndexExpr(target.index, dtype)
        if isinstance(target, Value) and ast.unparse(node).endswith(".to(tl.float32)"):
            return values.cast(target, FP32)
        return self._read_elementwise(node)

    def _read_elementwise(self, node: ast.expr) -> Value | None:
        node, arguments = copy.copy(node), list[Value | None]()

        def extract(child: ast.expr) -> ast.expr:
            if _is_literal(child):
                return child
            arguments.append(self.read_value(child))
            return ast.Name(f"{{{len(arguments) - 1}}}")

        match node:
            case ast.BinOp():
                node.left, node.right = extract(node.left), extract(node.right)
            case ast.UnaryOp():
                node.operand = extract(node.operand)
            case ast.Compare():
                node.left, node.comparators = extract(node.left), [*map(extract, node.comparators)]
            case ast.Call(func=ast.Attribute() as callee):
                node.func = ast.Attribute(extract(callee.value), callee.attr)
                node.args = [*map(extract, node.args)]
                node.keywords = [ast.keyword(k.arg, extract(k.value)) for k in node.keywords]
        known = [argument for argument in arguments if argument]
        if known != arguments:
            return None
        cast = CAST.fullmatch(text := ast.unparse(node))
        return op(Operator.CAST, *known, dtype=cast[1]) if cast else op(text, *known)

    def _read_load(self, node: ast.Call) -> Value | None:
        pointer, index, offsets = self._read_address(node.args[0])
        mask = self._read_mask(node.args[1]) if len(node.args) > 1 else TRUE
        if mask is None or None in offsets:
            return None
        if stored := self.stores.get(pointer):
            return stored.value if (stored.index, TRUE, []) == (index, mask, offsets) else None
        given = (ast.unparse(k.value) for k in node.keywords if k.arg == "other")
        other = "0.0" if mask is TRUE else next(given, "0.0")
        if not offsets:
            return Load(pointer, index, mask, other)
        offset = values.fold_pairwise(Operator.ADD, [*filter(None, offsets)])
        checked = [value for value in values.toposort([offset]) if value in self.checks]
        self.unused_checks.difference_update(checked)
        in_bounds = values.fold_pairwise(Operator.AND, [TRUE, *(self.checks[v] for v in checked)])
        return Gather(pointer, index, mask, other, offset, in_bounds)


def _split_sum(node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.BinOp(left=left, op=ast.Add(), right=right) if not _match_min_max(node):
            return [*_split_sum(left), *_split_sum(right)]
    return [node]


def _match_min_max(node: ast.expr) -> tuple[bool, ast.expr, ast.expr] | None:
    """Match Inductor's `a * (a <= b) + b * (b < a)`. Return whether it is a minimum, a and b."""
    match node:
        case ast.BinOp(ast.BinOp(a, ast.Mult(), ast.Compare(_, [order], [b])), ast.Add()):
            is_min, one, other = isinstance(order, ast.LtE), ast.unparse(a), ast.unparse(b)
            sign = "<" if is_min else ">"
            text = f"({one}) * (({one}) {sign}= ({other})) + ({other}) * (({other}) {sign} ({one}))"
            if ast.dump(node) == ast.dump(ast.parse(text, mode="eval").body):
                return is_min, a, b
    return None


def _get_index(found: object) -> Index | None:
    index = found.index if isinstance(found, IndexExpr) else found
    return index if isinstance(index, Index) else None


def _is_literal(node: ast.expr) -> bool:
    return not any(
        (isinstance(part, ast.Name) and part.id not in NAMESPACES)
        or (isinstance(part, ast.Call) and ast.unparse(part.func) != "float")
        for part in ast.walk(node)
    )


def _compute_index(operator: ast.operator, left: object, right: object) -> Index | None:
    if not (isinstance(left, Index) and isinstance(right, Index)):
        return None
    # Triton rounds a negative quotient towards zero, and an Index does not.
    divides = not right.terms and right.constant > 0 and left.lowest >= 0
    match operator:
        case ast.Add():
            return left + right
        case ast.Sub():
            return left - right
        case ast.Mult() if not (left.terms and right.terms):
            return left * right.constant if left.terms else right * left.constant
        case ast.FloorDiv() if divides:
            return left // right.constant
        case ast.Mod() if divides:
            return left % right.constant
    return None
