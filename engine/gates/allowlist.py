"""Checks what source may contain: only jit functions if generated, and no escapes otherwise."""

import ast
import re
from collections.abc import Collection, Iterator

from kernelopt.engine.core import syntax
from kernelopt.engine.gates.verdicts import Refusal


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


MAX_SOURCE_BYTES = 1 << 20

KERNEL_IMPORTS = (
    "import triton",
    "import triton.language as tl",
    "from torch._inductor.runtime import triton_helpers",
    "from torch._inductor.runtime.triton_helpers import libdevice",
    "from torch._inductor.runtime.triton_helpers import math as tl_math",
)
NAMESPACES = _words(
    "tl tl.math tl.core tl.extra.cuda tl.PropagateNan triton.language triton_helpers libdevice "
    "tl_math"
)
BUILTINS = frozenset(("abs", "float", "int", "max", "min", "range"))
TENSOR_ATTRIBUTES = _words(
    "T broadcast_to cast dtype element_ty load max min permute reshape shape store sum to trans "
    "type"
)
KERNEL_STATEMENTS = (
    *(ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr),
    *(ast.For, ast.While, ast.If, ast.Return, ast.Pass),
)

UNCACHED = re.compile(r"volatile=|cache_modifier='\.cv'")

FORBIDDEN_MODULES = _words(
    "_thread asyncio atexit builtins concurrent ctypes gc http importlib inspect io kernelopt "
    "marshal mmap multiprocessing os pathlib pickle requests runpy shutil signal socket "
    "subprocess sys tempfile threading time unittest urllib"
)
FORBIDDEN_BUILTINS = _words(
    "__builtins__ __import__ breakpoint compile delattr eval exec globals open vars"
)
STREAM_NAMES = frozenset(("Stream", "ExternalStream", "set_stream", "stream"))
INTROSPECTION = frozenset(("__builtins__", "__code__", "__globals__", "__subclasses__", "f_back"))


def parse(source: str | bytes) -> ast.Module:
    if len(source) > MAX_SOURCE_BYTES:
        raise Refusal("allowlist", f"the source is over {MAX_SOURCE_BYTES:,} bytes long")
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise Refusal("compile", f"SyntaxError: {error}") from None


def check_generated(tree: ast.Module) -> None:
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    for node in tree.body:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if not (node in functions or is_docstring or ast.unparse(node) in KERNEL_IMPORTS):
            raise _forbidden(node, "only Triton's imports and jit functions may be at the top")
    for function in functions:
        _check_signature(function)
        known = _find_variables(function) | {helper.name for helper in functions}
        for statement in function.body:
            _check_kernel_code(statement, known)


def check_body(function: ast.FunctionDef, original: ast.FunctionDef) -> None:
    """Check a new body for a user's kernel, which may also use whatever the old one does."""
    ours, theirs = ((f.name, ast.dump(f.args), f.returns is None) for f in (function, original))
    if ours != theirs or function.decorator_list or function.returns:
        raise Refusal("contract", f"it must have {original.name}'s signature, and no decorator")
    inherited = (node for statement in original.body for node in ast.walk(statement))
    used = {ast.unparse(node) for node in inherited if isinstance(node, (ast.Name, ast.Attribute))}
    known = _find_variables(function)
    for statement in function.body:
        _check_kernel_code(statement, known, used)
    if not any(_find_polls(original)):
        check_no_waiting(function)
    check_special_calls(ast.unparse(function), ast.unparse(original))


def check_special_calls(source: str, original: str) -> None:
    """Require the same random draws and the same inline assembly as in the original."""
    names = [_list_callable_names(parse(text)) for text in (source, original)]
    for prefix, rule in (("rand", "randomness"), ("inline_asm", "allowlist")):
        found, had = (sorted(name for name in each if name.startswith(prefix)) for each in names)
        if found != had:
            raise Refusal(rule, f"it calls {found}, and the original {had}")


def _list_callable_names(tree: ast.AST) -> list[str]:
    """Return the names that are called, and every attribute, since a variable could call it."""
    called = (it.func for it in ast.walk(tree) if isinstance(it, ast.Call))
    attributes = [it.attr for it in ast.walk(tree) if isinstance(it, ast.Attribute)]
    return [*attributes, *(it.id for it in called if isinstance(it, ast.Name))]


def check_no_waiting(tree: ast.AST) -> None:
    """Refuse a spin-wait. It may always end on this GPU, and never on a smaller or busier one."""
    if poll := next(_find_polls(tree), None):
        raise _forbidden(poll, "a program that waits for another can hang where fewer run at once")


def _find_polls(tree: ast.AST) -> Iterator[ast.AST]:
    """Yield each grid barrier, and each atomic or uncached read in a loop or a loop's helper."""
    yield from (it for it in ast.walk(tree) if "grid_barrier" in getattr(it, "attr", ""))
    called = {ast.unparse(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    unused = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for loop in ast.walk(tree):
        is_helper = isinstance(loop, ast.FunctionDef) and loop.name in called
        for node in ast.walk(loop) if is_helper or isinstance(loop, (ast.For, ast.While)) else ():
            if isinstance(node, ast.Call) and node not in unused:
                settings = map(ast.unparse, node.keywords)
                if "atomic_" in ast.unparse(node.func) or any(map(UNCACHED.match, settings)):
                    yield node


def _check_signature(function: ast.FunctionDef) -> None:
    """Refuse other decorators, defaults and annotations, which run as Python on import."""
    signature = function.args
    annotations = {ast.unparse(a.annotation) for a in signature.args if a.annotation}
    extras = (signature.posonlyargs, signature.kwonlyargs, signature.vararg, signature.kwarg)
    if [ast.unparse(decorator) for decorator in function.decorator_list] != ["triton.jit"]:
        raise _forbidden(function, "every function must be a plain @triton.jit")
    if annotations - {"tl.constexpr"} or signature.defaults or function.returns or any(extras):
        raise _forbidden(function, "parameters must be plain, or marked tl.constexpr")


def _find_variables(function: ast.FunctionDef) -> set[str]:
    return {*BUILTINS, *(a.arg for a in function.args.args), *syntax.find_assigned(function)}


def _check_kernel_code(node: ast.AST, known: Collection[str], used: Collection[str] = ()) -> None:
    if isinstance(node, (ast.Name, ast.Attribute)) and ast.unparse(node) in used:
        return
    if isinstance(node, ast.stmt) and not isinstance(node, KERNEL_STATEMENTS):
        raise _forbidden(node, "this statement has no place in a kernel")
    if isinstance(node, ast.Name) and (node.id not in known or node.id in FORBIDDEN_BUILTINS):
        raise _forbidden(node, "this name has no place in a kernel")
    if isinstance(node, ast.Attribute):
        is_read = isinstance(node.ctx, ast.Load) and not node.attr.startswith("_")
        if is_read and ast.unparse(node.value) in NAMESPACES:
            return
        if not is_read or node.attr not in TENSOR_ATTRIBUTES:
            raise _forbidden(node, "this attribute has no place in a kernel")
    for child in ast.iter_child_nodes(node):
        _check_kernel_code(child, known, used)


def check_host_code(tree: ast.Module) -> None:
    """Refuse common mistakes and shortcuts in a submission's host code. This is no sandbox."""
    imported = {name for name, _, _ in _find_imports(tree)}
    for _, module, node in _find_imports(tree):
        if module.partition(".")[0] in FORBIDDEN_MODULES:
            raise _forbidden(node, "a kernel needs no files, clocks, threads or processes")
        if module.startswith("torch") and module.rpartition(".")[2] in STREAM_NAMES:
            raise _forbidden(node, "work on another stream can escape the timer")
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in FORBIDDEN_BUILTINS:
            raise _forbidden(node, "a kernel needs no files or dynamic code")
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr" and node.args:
            if _root(node.args[0]) in imported:
                raise _forbidden(node, "a candidate may not change a library's state")
        elif isinstance(node, ast.Attribute):
            _check_host_attribute(node, imported)


def _check_host_attribute(node: ast.Attribute, imported: set[str]) -> None:
    if node.attr in INTROSPECTION:
        raise _forbidden(node, "a kernel needs no introspection")
    if _root(node) in imported and node.attr in STREAM_NAMES:
        raise _forbidden(node, "work on another stream can escape the timer")
    if _root(node) in imported and not isinstance(node.ctx, ast.Load):
        raise _forbidden(node, "a candidate may not change a library's state")


def find_imported_modules(tree: ast.Module) -> set[str]:
    return {module for _, module, _ in _find_imports(tree)}


def _find_imports(tree: ast.Module) -> Iterator[tuple[str, str, ast.AST]]:
    """Yield the name that each import binds, its dotted source and its statement."""
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) and node.module else ""
            for alias in node.names:
                yield alias.asname or alias.name.partition(".")[0], prefix + alias.name, node


def _root(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _forbidden(node: ast.AST, why: str) -> Refusal:
    text = next(line for line in ast.unparse(node).splitlines() if not line.startswith("@"))
    return Refusal("allowlist", f"line {getattr(node, 'lineno', '?')}, `{text[:80]}`: {why}")
