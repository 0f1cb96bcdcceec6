"""A launch plan as the agents read and write it: jit functions, and a `launch` that is not run.

The templates are no part of that text. A draft calls them by name, or defines its own instead.
"""

import ast
import contextlib
import copy
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from kernelopt.engine.agents import code as python
from kernelopt.engine.backends.inductor.shape_reads import ShapeReads
from kernelopt.engine.codegen.library.template_calls import find_called
from kernelopt.engine.codegen.tidy import drafts, make_title
from kernelopt.engine.core import library_calls, syntax
from kernelopt.engine.core.plan import (
    FREE_OPTIONS,
    KERNEL_PREFIX,
    MULTIPROCESSORS,
    Argument,
    Constant,
    LaunchPlan,
    Numbers,
    Pointer,
    Region,
    Scratch,
    Step,
    evaluate,
    make_module,
)
from kernelopt.engine.gates import allowlist, static
from kernelopt.engine.gates.verdicts import Refusal

MAX_LAUNCHES = 12
MAX_EXPRESSION_LENGTH = 200
DESCRIBED_TYPES = ("*fp16", "*bf16", "*fp32")


def render(region: Region, plan: LaunchPlan, *, is_compiled: bool = False) -> str:
    """Return the plan's text. The compiler's own kernels leave out the library call's work."""
    functions, templates = _list_functions(ast.parse(plan.source)), _list_templates(plan)
    lines = [f'{each.name} = scratch("{each.dtype}", {each.numel})' for each in plan.scratch]
    for step in plan.steps:
        values = {name: repr(value) for name, value in step.constants.items()}
        values |= {argument.name: _write_argument(argument) for argument in step.arguments}
        words = [f"{p.arg}={values[p.arg]}" for p in functions[step.kernel].args.args]
        words += [f"{name}={step.options[name]}" for name in FREE_OPTIONS if name in step.options]
        lines.append(f"{step.kernel}[({', '.join(step.grid)})]({', '.join(words)})")
    if region.library and is_compiled:
        lines.insert(region.library.position, "...  # the library call")
    parameters = [*(f"p{index}" for index in range(len(region.pointers))), *region.size_names]
    launch = "\n    ".join([f"def launch({', '.join(parameters)}):", *lines])
    own = (function for name, function in functions.items() if name not in templates)
    return "\n\n".join([*(python.extract_source(plan.source, it) for it in own), launch])


def render_templates(plan: LaunchPlan) -> str:
    """Return the plan's templates. One that is launched only prepares data, and is left bare."""
    launched, texts = {step.kernel for step in plan.steps}, []
    for name, text in _list_templates(plan).items():
        function = _list_functions(ast.parse(text))[name]
        if name in launched and ast.get_docstring(function):
            text = "\n".join([*text.split("\n")[: function.body[0].end_lineno], "    ...\n"])
        texts.append(text)
    return "\n".join(texts)


def _write_argument(argument: Argument) -> str:
    if not argument.rows:
        return argument.value
    (rows, length), block = argument.rows, re.findall(r"\[.*\]", argument.type)[0]
    return f"descriptor({argument.value}, [{rows}, {length}], {block})"


def _list_functions(tree: ast.Module) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


def _find_templates(names: Iterable[str]) -> dict[str, str]:
    """Return the source of each template among the names, and of those that it calls."""
    texts = find_called(" ".join(sorted(names)))
    return {re.findall(r"def (\w+)", text)[0]: text for text in texts}


def _list_templates(plan: LaunchPlan) -> dict[str, str]:
    """Return the templates that the plan has unchanged."""
    found = _find_templates(_list_functions(ast.parse(plan.source)))
    return {name: text for name, text in found.items() if text in plan.source}


def _supply_templates(functions: Collection[ast.FunctionDef]) -> dict[str, str]:
    """Return the templates that a draft uses and does not define."""
    defined, used = {function.name for function in functions}, set[str]()
    for function in functions:
        variables = {*syntax.find_assigned(function), *(it.arg for it in function.args.args)}
        used |= syntax.find_names(function) - variables
    found = _find_templates(used - defined)
    return {name: text for name, text in found.items() if name not in defined}


def _list_titles(region: Region) -> list[str]:
    titles = [make_title(step.kernel) for step in region.baseline.steps]
    if call := region.library:
        titles.insert(call.position, library_calls.get_name(call))
    return titles


def read(region: Region, code: str) -> LaunchPlan:
    """Return the plan, or raise `Refusal`. Gate 1 judges all but `launch` and the usual imports."""
    code = python.normalize_newlines(code)
    allowlist.check_no_waiting(python.parse(code))
    tree = ast.parse(code := drafts.repair(code))
    functions = _list_functions(tree)
    templates = _supply_templates(functions.values())
    if (launch := functions.pop("launch", None)) is None:
        raise Refusal("contract", "there is no `def launch(…)`")
    reader = _Reader(region, functions, _list_functions(ast.parse("".join(templates.values()))))
    for statement in launch.body:
        try:
            reader.read(statement)
        except ValueError as error:
            raise python.refuse(statement, error) from None
    if not 1 <= len(reader.steps) <= MAX_LAUNCHES:
        raise Refusal("contract", f"`launch` must make 1 to {MAX_LAUNCHES} launches")
    kept = [node for node in tree.body if node is not launch and not python.is_usual_preamble(node)]
    source = "\n\n\n".join(python.extract_source(code, node) for node in kept)
    if reader.names:
        calls = rf"(?<![\w.])({'|'.join(reader.names)})(?=\s*\()"
        source = re.sub(calls, lambda name: reader.names[name[1]], source)
    about = f"Computes {', then '.join(dict.fromkeys(_list_titles(region)))}."
    source = make_module([*templates.values(), f"{source}\n"], about)
    allowlist.check_no_waiting(allowlist.parse(source))  # a template's loop may call their helper
    return LaunchPlan(source, tuple(reader.steps), tuple(reader.scratch))


class _Reader:
    """This reads `launch`. Types, alignment and numerical flags come from the original's steps."""

    def __init__(
        self,
        region: Region,
        functions: Mapping[str, ast.FunctionDef],
        templates: Mapping[str, ast.FunctionDef],
    ) -> None:
        self._region, self._templates = region, templates
        self._functions = {**templates, **functions}
        self._pointers: dict[str, Argument] = {}
        for argument in static.list_pointers(region):
            if argument.divisible or argument.value not in self._pointers:
                self._pointers[argument.value] = argument
        self._sizes: dict[str, str] = {}
        self._grids: dict[str, list[ast.expr]] = {}
        self.steps: list[Step] = []
        self.scratch: list[Scratch] = []
        self.names: dict[str, str] = {}  # a kernel's name goes into a path, so it is ours

    def read(self, statement: ast.stmt) -> None:
        match ShapeReads(self._find_layout, self._number).visit(copy.deepcopy(statement)):
            case ast.Expr(value=ast.Call(func=ast.Subscript(value=ast.Name(id=name))) as call):
                self._launch(name, call)
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                self._assign(name, value)
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                self._unpack(names, values)
            case ast.Expr(value=ast.Constant()) | ast.Return(value=None):
                pass
            case _:
                raise ValueError("`launch` holds only `name = …` and `kernel[grid](…)`")

    def _find_layout(self, name: str) -> Pointer | None:
        argument = self._pointers.get(name)
        if not argument or not re.fullmatch(r"p\d+", argument.value):
            return None
        if names := self._region.size_names:  # a number would serve only the largest
            raise ValueError(f"its sizes vary, so write them with {', '.join(names)}")
        return self._region.get_pointer(argument.value)

    def _unpack(self, names: Sequence[ast.expr], values: Sequence[ast.expr]) -> None:
        if len(names) != len(values) or not all(isinstance(name, ast.Name) for name in names):
            raise ValueError(f"it takes {len(values)} names to unpack that")
        self._sizes |= dict(zip(map(ast.unparse, names), map(self._size, values), strict=True))

    def _assign(self, name: str, value: ast.expr) -> None:
        match value:
            case ast.Call(func=ast.Name(id="scratch"), args=[ast.Constant(str(dtype)), numel]):
                if dtype not in static.TRITON_TYPES:
                    raise ValueError(f"the dtypes are {', '.join(static.TRITON_TYPES)}")
                scratch = Scratch(f"scratch{len(self.scratch)}", dtype, self._size(numel))
                self.scratch.append(scratch)
                kind = f"*{static.TRITON_TYPES[dtype]}"
                self._pointers[name] = Argument("", kind, scratch.name, divisible=True)
            case ast.Tuple(elts=axes):
                self._grids[name] = axes
            case _ if pointer := self._pointer(value):
                self._pointers[name] = pointer
            case _:
                self._sizes[name] = self._size(value)

    def _launch(self, name: str, call: ast.Call) -> None:
        if name not in self._functions:
            raise ValueError(f"there is no kernel {name}")
        parameters = self._functions[name].args.args
        given = dict(zip((parameter.arg for parameter in parameters), call.args, strict=False))
        given |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
        originals = self._region.baseline.steps
        flags = originals[0].options if originals else {"sanitize_overflow": False}
        options = {**flags, "num_warps": 4, "num_stages": 1}
        options |= {key: self._number(given.pop(key)) for key in FREE_OPTIONS if key in given}
        if len(call.args) > len(parameters) or set(given) != {p.arg for p in parameters}:
            raise ValueError(f"{name} takes {', '.join(p.arg for p in parameters)}")
        passed = [(p.arg, self._value(p, given[p.arg])) for p in parameters]
        arguments = tuple(value for _, value in passed if isinstance(value, Argument))
        constants = {key: value for key, value in passed if not isinstance(value, Argument)}
        assert isinstance(call.func, ast.Subscript)
        grid = self._grid(call.func.slice, constants)
        if name not in self._templates:
            stem = KERNEL_PREFIX + _list_titles(self._region)[-1]
            name = self.names.setdefault(name, f"{stem}_{len(self.names)}")
        self.steps.append(Step(name, arguments, constants, grid, options))

    def _pointer(self, node: ast.expr) -> Argument | None:
        match node:
            case ast.Name(id=name):
                return self._pointers.get(name)
            case ast.Call(func=ast.Name(id="descriptor")):
                return self._descriptor(node)
        return None

    def _descriptor(self, call: ast.Call) -> Argument:
        """Read a TMA descriptor. Gate 1 holds it to its buffer's size and alignment."""
        match [getattr(node, "elts", node) for node in (*call.args, *call.keywords)]:
            case [ast.Name(id=name), [rows, length], [*block]] if len(block) == 2:
                pointer, height = self._pointers.get(name), self._size(rows)
                sizes = [self._number(length), *map(self._number, block)]
            case _:
                raise ValueError("write descriptor(pointer, [rows, length], [height, width])")
        if not pointer or pointer.type not in DESCRIBED_TYPES:
            raise ValueError(f"a descriptor needs a pointer of {', '.join(DESCRIBED_TYPES)}")
        if min(evaluate(height, self._region.size_names), *sizes) < 1:
            raise ValueError("a descriptor's sizes are positive")
        kind = f"tensordesc<{pointer.type[1:]}{sizes[1:]}>"
        shape = int(height) if height.isdecimal() else height, sizes[0]
        return Argument("", kind, pointer.value, rows=shape)

    def _value(self, parameter: ast.arg, node: ast.expr) -> Argument | Constant:
        if isinstance(node, ast.Tuple) and parameter.annotation:
            return tuple(map(self._numbers, node.elts))
        if pointer := self._pointer(node):
            return replace(pointer, name=parameter.arg)
        with contextlib.suppress(ValueError):  # it is no literal, so it must be a size
            if type(value := python.read_literal(node)) is not int or parameter.annotation:
                return value
        if parameter.annotation:
            return self._number(node)
        size = self._size(node)
        number = evaluate(size, self._region.size_names)
        if size == "1":  # as Triton's own launcher has it
            return 1
        kind = "i32" if abs(number) < static.INT32_LIMIT else "i64"
        return Argument(parameter.arg, kind, size, size.isdecimal() and number % 16 == 0)

    def _grid(self, node: ast.expr, constants: Mapping[str, object]) -> tuple[str, str, str]:
        axes = node.elts if isinstance(node, ast.Tuple) else [node]
        axes = self._grids.get(ast.unparse(node), axes)
        if not 1 <= len(axes) <= 3:
            raise ValueError("a grid has one to three axes")
        known = {name: str(value) for name, value in constants.items() if type(value) is int}
        x, y, z, *_ = *(self._size(axis, known) for axis in axes), "1", "1"
        return x, y, z

    def _numbers(self, node: ast.expr) -> int | Numbers:
        if isinstance(node, ast.Tuple):
            return tuple(map(self._number, node.elts))
        return self._number(node)

    def _number(self, node: ast.expr) -> int:
        return evaluate(self._size(node), {})

    def _size(self, node: ast.expr, constants: Mapping[str, str] | None = None) -> str:
        """Return a number, or an expression in the dynamic sizes and the number of SMs."""
        known = {**(constants or {}), **self._sizes}
        text = ast.unparse(node).replace("triton.cdiv", "cdiv")
        text = re.sub(
            r"\w+", lambda word: f"({known[word[0]]})" if word[0] in known else word[0], text
        )
        sizes = {**self._region.size_names, MULTIPROCESSORS: 1}  # gate 1 allows it only in a grid
        if len(text) > MAX_EXPRESSION_LENGTH or abs(evaluate(text, sizes)) >= 2**63:
            raise ValueError("a size is too long or too large")
        with contextlib.suppress(ValueError):  # it depends on a dynamic size
            number = evaluate(text, {})
            return str(number) if number >= 0 else f"0 - {-number}"  # sizes have no unary minus
        return text
