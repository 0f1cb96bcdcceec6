"""A launch plan as the agents read and write it: jit functions, and a `launch` that is not run."""

import ast
import contextlib
import re
from collections.abc import Mapping

from kernelopt.engine.agents import code as python
from kernelopt.engine.codegen.tidy import drafts, make_title, summarize
from kernelopt.engine.core.plan import (
    FREE_OPTIONS,
    KERNEL_PREFIX,
    Argument,
    Constant,
    LaunchPlan,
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


def render(region: Region, plan: LaunchPlan) -> str:
    tree = ast.parse(plan.source)
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    lines = [f'{each.name} = scratch("{each.dtype}", {each.numel})' for each in plan.scratch]
    for step in plan.steps:
        values = {name: repr(value) for name, value in step.constants.items()}
        values |= {argument.name: argument.value for argument in step.arguments}
        words = [f"{p.arg}={values[p.arg]}" for p in functions[step.kernel].args.args]
        words += [f"{name}={step.options[name]}" for name in FREE_OPTIONS if name in step.options]
        lines.append(f"{step.kernel}[({', '.join(step.grid)})]({', '.join(words)})")
    parameters = [*(f"p{index}" for index in range(len(region.pointers))), *region.size_names]
    launch = "\n    ".join([f"def launch({', '.join(parameters)}):", *lines])
    return "\n\n".join(
        [*(python.extract_source(plan.source, f) for f in functions.values()), launch]
    )


def read(region: Region, code: str) -> LaunchPlan:
    """Return the plan, or raise `Refusal`. Gate 1 judges all but `launch` and the usual imports."""
    code = python.normalize_newlines(code)
    allowlist.check_no_waiting(python.parse(code))
    tree = ast.parse(code := drafts.repair(code))
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    if (launch := functions.pop("launch", None)) is None:
        raise Refusal("contract", "there is no `def launch(…)`")
    reader = _Reader(region, functions)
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
    source = make_module([f"{source}\n"], summarize(region.baseline))
    return LaunchPlan(source, tuple(reader.steps), tuple(reader.scratch))


class _Reader:
    """This reads `launch`. Types, alignment and numerical flags come from the original's steps."""

    def __init__(self, region: Region, functions: Mapping[str, ast.FunctionDef]) -> None:
        self._region, self._functions = region, functions
        self._pointers: dict[str, Argument] = {}
        for argument in (a for step in region.baseline.steps for a in step.arguments):
            if argument.is_pointer and (argument.divisible or argument.value not in self._pointers):
                self._pointers[argument.value] = argument
        self._sizes: dict[str, str] = {}
        self._grids: dict[str, list[ast.expr]] = {}
        self.steps: list[Step] = []
        self.scratch: list[Scratch] = []
        self.names: dict[str, str] = {}  # a kernel's name goes into a path, so it is ours

    def read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(value=ast.Call(func=ast.Subscript(value=ast.Name(id=name))) as call):
                self._launch(name, call)
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                self._assign(name, value)
            case ast.Expr(value=ast.Constant()) | ast.Return(value=None):
                pass
            case _:
                raise ValueError("`launch` holds only `name = …` and `kernel[grid](…)`")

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
            case ast.Name(id=other) if other in self._pointers:
                self._pointers[name] = self._pointers[other]
            case _:
                self._sizes[name] = self._size(value)

    def _launch(self, name: str, call: ast.Call) -> None:
        if name not in self._functions:
            raise ValueError(f"there is no kernel {name}")
        parameters = self._functions[name].args.args
        given = dict(zip((parameter.arg for parameter in parameters), call.args, strict=False))
        given |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
        options = {**self._region.baseline.steps[0].options, "num_warps": 4, "num_stages": 1}
        options |= {key: self._number(given.pop(key)) for key in FREE_OPTIONS if key in given}
        if len(call.args) > len(parameters) or set(given) != {p.arg for p in parameters}:
            raise ValueError(f"{name} takes {', '.join(p.arg for p in parameters)}")
        passed = [(p.arg, self._value(p, given[p.arg])) for p in parameters]
        arguments = tuple(value for _, value in passed if isinstance(value, Argument))
        constants = {key: value for key, value in passed if not isinstance(value, Argument)}
        assert isinstance(call.func, ast.Subscript)
        grid = self._grid(call.func.slice, constants)
        stem = KERNEL_PREFIX + make_title(self._region.baseline.steps[-1].kernel)
        kernel = self.names.setdefault(name, f"{stem}_{len(self.names)}")
        self.steps.append(Step(kernel, arguments, constants, grid, options))

    def _value(self, parameter: ast.arg, node: ast.expr) -> Argument | Constant:
        if isinstance(node, ast.Tuple) and parameter.annotation:
            return tuple(map(self._number, node.elts))
        if isinstance(node, ast.Name) and (pointer := self._pointers.get(node.id)):
            return Argument(parameter.arg, pointer.type, pointer.value, pointer.divisible)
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

    def _number(self, node: ast.expr) -> int:
        return evaluate(self._size(node), {})

    def _size(self, node: ast.expr, constants: Mapping[str, str] | None = None) -> str:
        """Return a number, or an expression in the region's dynamic sizes alone."""
        known = {**(constants or {}), **self._sizes}
        text = ast.unparse(node).replace("triton.cdiv", "cdiv")
        text = re.sub(
            r"\w+", lambda word: f"({known[word[0]]})" if word[0] in known else word[0], text
        )
        sizes = self._region.size_names
        if len(text) > MAX_EXPRESSION_LENGTH or abs(evaluate(text, sizes)) >= 2**63:
            raise ValueError("a size is too long or too large")
        with contextlib.suppress(ValueError):  # it depends on a dynamic size
            number = evaluate(text, {})
            return str(number) if number >= 0 else f"0 - {-number}"  # sizes have no unary minus
        return text
