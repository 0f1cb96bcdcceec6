"""Takes no-op casts, named constants, aliases and dead lines out of a kernel, and joins its lines.

Operations keep their order, so Triton compiles the result to the same instructions.
"""

import ast
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from kernelopt.engine.codegen.tidy import variables
from kernelopt.engine.codegen.tidy.variables import NUMBERED, find_blocks, get_target

WIDTH = 88  # of black and ruff at their defaults
FP32 = "tl.float32"
ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div)
# These functions give the type of their first argument.
SAME_TYPE = re.compile(
    r"(tl|tl_math|libdevice)\.(abs|broadcast_to|cos|cumsum|erf|exp2?|expm1|log|log1p|log2|reduce"
    r"|reshape|rsqrt|sigmoid|sin|sqrt|sqrt_rn|sum|tanh)"
)
# These promote two of their arguments to a common type.
PROMOTED = {"tl.maximum": slice(2), "tl.minimum": slice(2), "tl.where": slice(1, 3)}
CONSTANT = re.compile(r"tl\.full\(\[[1, ]*\], (.+), tl\.(float32|int32)\)")
# Triton reads a literal outside fp32's normal range as fp64.
NUMBER = re.compile(r"-?\d{1,7}|-?\d{1,17}\.\d+|-?[\d.]+e[-+][0-2]\d|float\('-?(inf|nan)'\)")


def simplify(function: ast.FunctionDef, fp32_pointers: Collection[str]) -> None:
    _separate_loops(function)
    _DropNoOps(function, fp32_pointers).visit(function)
    _drop_aliases(function)
    _drop_dead(function)


def _separate_loops(function: ast.FunctionDef) -> None:
    """Rename the temporaries of a loop whose body is repeated, so that each is assigned once."""
    numbers = itertools.count(len(variables.find_names(function)))
    writes = variables.count_writes(function)
    loops = [statement for statement in function.body if isinstance(statement, ast.For)]
    for first, second in itertools.pairwise(loops):
        both = {*map(get_target, first.body)} & {*map(get_target, second.body)}
        repeated = filter(None, (NUMBERED.fullmatch(it) for it in sorted(both) if writes[it] == 2))
        variables.rename(first, {name[0]: f"{name[1]}{next(numbers)}" for name in repeated})


class _DropNoOps(ast.NodeTransformer):
    """This pass follows which values are fp32, and drops what does nothing to those."""

    def __init__(self, function: ast.FunctionDef, fp32_pointers: Collection[str]) -> None:
        self._writes, self._pointers = variables.count_writes(function), fp32_pointers
        self._fp32: set[str] = set()
        self._constants: dict[str, str] = {}

    def visit_Assign(self, node: ast.Assign) -> ast.Assign:
        self.generic_visit(node)
        self._fp32 -= {name.id for name in variables.find_names(node.targets[0])}
        if (name := get_target(node)) and self._is_fp32(node.value):
            self._fp32.add(name)
        constant = CONSTANT.fullmatch(ast.unparse(node.value))
        if constant and NUMBER.fullmatch(constant[1]) and self._writes[name] == 1:
            self._constants[name] = constant[1]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ARITHMETIC):
            node.left, node.right = self._write_literal(node.left, node.right)
        is_times_one = isinstance(node.op, ast.Mult) and ast.unparse(node.right) == "1.0"
        return node.left if is_times_one and self._is_fp32(node.left) else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        node.left, node.comparators[0] = self._write_literal(node.left, node.comparators[0])
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if (pair := PROMOTED.get(ast.unparse(node.func))) and len(node.args[pair]) == 2:
            node.args[pair] = self._write_literal(*node.args[pair])
        match node:
            case ast.Call(ast.Attribute(value, "to"), [dtype], []) if ast.unparse(dtype) == FP32:
                return value if self._is_fp32(value) else node
            case ast.Call(ast.Attribute(attr="device_assert"), [_, ast.Constant(str(message))]):
                node.args[1] = ast.Constant(message.partition(":")[0])  # the rest names variables
        return node

    def _write_literal(self, left: ast.expr, right: ast.expr) -> tuple[ast.expr, ast.expr]:
        """Put its number in the place of a constant that meets an fp32 value. One stays typed."""
        one, other = (self._constants.get(getattr(side, "id", "")) for side in (left, right))
        if other and not one and self._is_fp32(left):
            return left, ast.parse(other, mode="eval").body
        if one and not other and self._is_fp32(right):
            return ast.parse(one, mode="eval").body, right
        return left, right

    def _is_fp32(self, node: ast.expr) -> bool:
        match node:
            case ast.Name(id=name):
                return name in self._fp32
            case ast.UnaryOp(op=ast.USub(), operand=inner) | ast.Subscript(value=inner):
                return self._is_fp32(inner)
            case ast.BinOp(left, operator, right) if isinstance(operator, ARITHMETIC):
                return self._promotes_to_fp32([left, right])
            case ast.Call(func=ast.Attribute(attr="to" | "full" | "cast"), args=[*_, dtype]):
                return ast.unparse(dtype) == FP32
            case ast.Call(func=function, args=[first, *_] as arguments):
                if (callee := ast.unparse(function)) == "tl.load":
                    return ast.unparse(first).partition(" + ")[0] in self._pointers
                if pair := PROMOTED.get(callee.replace("triton_helpers", "tl")):
                    return self._promotes_to_fp32(arguments[pair])
                return bool(SAME_TYPE.fullmatch(callee)) and self._is_fp32(first)
        return False

    def _promotes_to_fp32(self, operands: list[ast.expr]) -> bool:
        typed = [each for each in operands if not NUMBER.fullmatch(ast.unparse(each))]
        return bool(typed) and all(map(self._is_fp32, typed))


def _find_tensors(function: ast.FunctionDef) -> set[str]:
    """Return the variables that plain assignments make. Triton turns even a constant into one."""
    targets = (node.targets[0] for node in ast.walk(function) if isinstance(node, ast.Assign))
    return {name.id for target in targets for name in variables.find_names(target)}


def _drop_aliases(function: ast.FunctionDef) -> None:
    """Drop each `a = b` of two variables that never change. A name in words outlives a number."""
    writes, names = variables.count_writes(function), dict[str, str]()
    assigned = _find_tensors(function)
    for block, _ in find_blocks(function):
        for statement in list(block):
            match statement:
                case ast.Assign([ast.Name(new)], ast.Name(old)) if old in assigned:
                    if writes[new] == writes[old] == 1:
                        old = names.get(old, old)
                        is_better = NUMBERED.fullmatch(old) and not NUMBERED.fullmatch(new)
                        gone, kept = (old, new) if is_better else (new, old)
                        names = {a: kept if b == gone else b for a, b in names.items()}
                        names[gone] = kept
                        block[:] = [each for each in block if each is not statement] or [ast.Pass()]
    variables.rename(function, names)


def _drop_dead(function: ast.FunctionDef) -> None:
    reads, count = variables.count_reads(function), 0
    for block, _ in find_blocks(function):
        live = [statement for statement in block if not variables.is_dead(statement, reads)]
        count += len(block) - len(live)
        block[:] = live or [ast.Pass()]
    if count:
        _drop_dead(function)


def join_lines(function: ast.FunctionDef) -> None:
    """Move each value that is used once into its use, while the line fits, and number the rest."""
    _shorten_names(function)
    reads, writes = variables.count_reads(function), variables.count_writes(function)
    tensors = _find_tensors(function)

    def is_movable(statement: ast.stmt) -> bool:
        name = get_target(statement)
        is_single = reads[name] == writes[name] == 1 and isinstance(statement, ast.Assign)
        return is_single and _is_tensor(statement.value, tensors)  # type: ignore[attr-defined]

    for block, depth in find_blocks(function):
        joined: list[ast.stmt] = []
        for statement in block:
            while joined and is_movable(joined[-1]) and _join(joined[-1], statement, depth):
                joined.pop()
            joined.append(statement)
        block[:] = joined
    _shorten_names(function)


def _is_tensor(node: ast.expr, tensors: Collection[str]) -> bool:
    """Tell whether the value is a tensor even where it is not assigned."""
    match node:
        case ast.Name(id=name):
            return name in tensors
        case ast.BinOp(left=left, right=right) | ast.Compare(left=left, comparators=[right]):
            return _is_tensor(left, tensors) or _is_tensor(right, tensors)
        case ast.UnaryOp(operand=inner) | ast.Subscript(value=inner):
            return _is_tensor(inner, tensors)
        case ast.Call(func=ast.Attribute(attr=callee)):
            return callee != "cdiv"
    return False


def _join(earlier: ast.stmt, statement: ast.stmt, depth: int) -> bool:
    """Move the earlier value into the statement, unless that reorders operations or is too long."""
    if not (isinstance(earlier, ast.Assign) and isinstance(statement, (ast.Assign, ast.Expr))):
        return False
    leading = itertools.takewhile(_is_inert, _list_in_order(statement.value))
    name = get_target(earlier)
    if not (use := next((n for n in leading if getattr(n, "id", "") == name), None)):
        return False
    _Replace(use, earlier.value).visit(statement)
    # A temporary's number will shrink, and must not decide what fits.
    if 4 * depth + len(NUMBERED.sub("v00", ast.unparse(statement))) <= WIDTH:
        return True
    _Replace(earlier.value, use).visit(statement)
    return False


def _list_in_order(node: ast.AST) -> Iterator[ast.AST]:
    """Yield an expression's nodes as they are evaluated. Its conditional parts are left out."""
    if not isinstance(node, (ast.IfExp, ast.BoolOp)):
        for child in ast.iter_child_nodes(node):
            yield from _list_in_order(child)
    yield node


def _is_inert(node: ast.AST) -> bool:
    """Tell whether Triton evaluates the node itself without any instruction."""
    is_operation = isinstance(node, (ast.BinOp, ast.UnaryOp, ast.Compare, ast.Call, ast.Subscript))
    if is_operation and NUMBER.fullmatch(ast.unparse(node)):
        return True
    return not (is_operation or isinstance(node, (ast.IfExp, ast.BoolOp)))


class _Replace(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old, self._new = old, new

    def visit(self, node: ast.AST) -> ast.AST:
        return self._new if node is self._old else self.generic_visit(node)


def _shorten_names(function: ast.FunctionDef) -> None:
    """Number the temporaries in order, with no gaps."""
    written = (n for n in _list_in_order(function) if isinstance(n, ast.Name))
    counts, names = Counter[str](), dict[str, str]()
    for name in dict.fromkeys(name.id for name in written):
        if (found := NUMBERED.fullmatch(name)) and found[1] != "d":
            names[name] = f"{found[1]}{counts[found[1]]}"
            counts[found[1]] += 1
    variables.rename(function, names)


def drop_lone_numbers(function: ast.FunctionDef) -> None:
    """Call `x0` just `x` where there is no `x1`, and so for its mask."""
    written = variables.count_writes(function)
    names = {*written, *variables.count_reads(function)}
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"\d+(?=(_ok)?$)", "", name)].append(name)
    lone = {same[0]: stem for stem, same in alike.items() if len(same) == 1}
    local = written.keys() - {parameter.arg for parameter in function.args.args}
    worded = (name for name in local & lone.keys() if not NUMBERED.fullmatch(name))
    variables.rename(function, {name: lone[name] for name in worded})
