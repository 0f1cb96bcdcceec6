"""Parses an Inductor wrapper into its windows of launches."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .text import bodies_in
from .windows import Kernel, Launch, Library, Value, Window, callee, names_in

REPLACEABLE = ("pointwise", "reduction", "persistent_reduction")
SHAPE_CHECKS = (
    "assert_alignment",
    "assert_size_stride",
    "assert_size_stride_grouped",
    "assert_tensor_metadata",
)
# The calls that `library-calls: compete` may take over.
LIBRARY = re.compile(
    r"extern_kernels\.(mm|addmm|bmm|baddbmm|convolution)"
    r"|torch\.(ops\.aten\._scaled_dot_product_"
    r"(?:efficient_attention|flash_attention_for_cpu)\.default)"
)
# Of this call, only the weight's gradient may be taken over.
CONVOLUTION_BACKWARD = "torch.ops.aten.convolution_backward.default"
BACKWARD_KEYWORDS = (
    *("bias_sizes", "stride", "padding", "dilation"),
    *("transposed", "output_padding", "groups", "output_mask"),
)
INPUT_ONLY, WEIGHT_ONLY = [True, False, False], [False, True, False]


def _is_jitted(node: ast.AST) -> bool:
    decorators = getattr(node, "decorator_list", [])
    return bool(decorators) and ast.unparse(decorators[-1]).startswith("triton.jit")


def _integer(node: ast.AST) -> int | None:
    return (
        node.value
        if isinstance(node, ast.Constant) and type(node.value) is int
        else None
    )


class Wrapper:
    """Follows the buffers through a wrapper's straight-line code."""

    def __init__(self, source: str) -> None:
        self.lines = source.split("\n")
        self.tree = ast.parse(source)
        self._kernels: dict[str, Kernel] = {}
        self._runs: list[list[Launch]] = []
        for variable, name, text, as_written in self._definitions():
            if any(f"@triton_heuristics.{kind}(" in text for kind in REPLACEABLE):
                self._kernels[f"{variable}.run"] = Kernel(
                    name, text, bodies_in(as_written)
                )
        for function in ast.walk(self.tree):
            if isinstance(function, ast.FunctionDef) and not _is_jitted(function):
                self._views: dict[str, tuple[Value, int | None]] = {}
                self._reads = Counter(
                    n.id for n in names_in(function) if type(n.ctx) is ast.Load
                )
                self._layouts = _declared_layouts(function)
                self._follow(function.body, torch.device("cpu"))

    def _definitions(self) -> Iterator[tuple[str, str, str, str]]:
        """Yield each kernel's variable, name, source with helpers, and lines here."""
        helpers: list[str] = []
        node: Any
        for node in self.tree.body:
            start = min(
                each.lineno for each in (node, *getattr(node, "decorator_list", ()))
            )
            text = "\n".join(self.lines[start - 1 : node.end_lineno])
            if (
                isinstance(node, ast.Assign)
                and callee(node.value) == "async_compile.triton"
            ):
                call: Any = node.value
                name, source = (argument.value for argument in call.args[:2])
                yield ast.unparse(node.targets[0]), name, source, text
            elif _is_jitted(node) and len(node.decorator_list) == 1:
                helpers.append(text)
            elif _is_jitted(node):
                # Torch 2.16 defines each kernel here, after its own helpers.
                yield node.name, node.name, "\n".join([*helpers, text]), text
                helpers = []

    def windows(self, longest: int, library_calls: int = 0) -> Iterator[Window]:
        """Longest first, with no more than that many library calls in each."""
        for length in range(longest, 0, -1):
            for run in self._runs:
                for start in range(len(run) - length + 1):
                    launches = run[start : start + length]
                    if (
                        sum(isinstance(launch.kernel, Library) for launch in launches)
                        <= library_calls
                    ):
                        yield Window(launches)

    def _follow(self, block: list[ast.stmt], device: torch.device) -> None:
        self._runs.append([])
        taken: ast.stmt | None = None
        block = [
            statement for statement in block if not isinstance(statement, ast.Delete)
        ]
        for statement, following in zip(block, [*block[1:], None], strict=False):
            if isinstance(statement, ast.With):
                card = re.search(
                    r"cuda\._DeviceGuard\((\d+)", ast.unparse(statement.items[0])
                )
                self._follow(
                    statement.body,
                    torch.device("cuda", int(card[1])) if card else device,
                )
            elif (
                statement is taken
                or self._launch(statement)
                or self._bookkeeping(statement)
            ):
                continue
            elif last := self._library(statement, following, device):
                taken = last
                continue
            else:
                self._weight_gradient(statement, block, device)
                self._opaque(statement)
            self._runs.append([])

    def _view(self, node: ast.AST) -> tuple[Value, int | None] | None:
        if isinstance(node, ast.Name):
            return self._views.setdefault(node.id, (Value(owned=False), 0))
        if not isinstance(node, ast.Call) or callee(node) != "reinterpret_tensor":
            return None
        base, shift = self._view(node.args[0]), _integer(node.args[3])
        return base and (
            base[0],
            None if base[1] is None or shift is None else base[1] + shift,
        )

    def _launch(self, statement: ast.stmt) -> bool:
        call: Any = statement.value if isinstance(statement, ast.Expr) else None
        kernel = self._kernels.get(callee(call))
        if not kernel or [keyword.arg for keyword in call.keywords] != ["stream"]:
            return False
        if len(call.args) != len(kernel.parameters) or call.lineno != call.end_lineno:
            return False
        pointers = {}
        for position, parameter in enumerate(kernel.parameters):
            if kernel.takes_pointer(parameter):
                view = self._view(call.args[position])
                if view is None or view[1] is None:
                    return False
                pointers[position] = (view[0], view[1])
            elif kernel.meta["signature"][parameter] not in ("i32", "i64", "constexpr"):
                return False
        for position, (value, _) in pointers.items():
            value.use(call.lineno, reads=kernel.parameters[position] in kernel.reads)
        self._runs[-1].append(Launch(kernel, call, statement, call.args, pointers))
        return True

    def _layout(self, node: Any) -> str:
        is_view = callee(node) == "reinterpret_tensor"
        return (
            _layout_text(node.args[1:3]) if is_view else self._layouts.get(node.id, "")
        )

    def _library(
        self, statement: Any, following: Any, device: torch.device
    ) -> ast.stmt | None:
        """Gives the last statement that belongs to the call."""
        call: Any = getattr(statement, "value", None)
        if (
            not (known := LIBRARY.fullmatch(callee(call)))
            or call.lineno != call.end_lineno
        ):
            return None
        operands = [
            a for a in call.args if not isinstance(a, (ast.Constant, ast.UnaryOp))
        ]
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        result, last, allocation = keywords.pop("out", None), statement, ""
        if isinstance(statement, ast.Assign):
            name = ast.unparse(statement.targets[0])
            if known[
                2
            ]:  # attention gives a tuple, of which only the first may be needed
                picks = isinstance(following, ast.Assign) and ast.unparse(
                    following.value
                )
                if picks != f"{name}[0]" or self._reads[name] > 1:
                    return None
                last = following
            result = last.targets[0]
            like = ast.unparse(operands[0])
            empty = f"_kernelopt_empty({like}, {self._layout(result)})"
            allocation = f"{ast.unparse(result)} = {empty}"
            allocation += f"; {name} = ({ast.unparse(result)},)" if known[2] else ""
            if not self._layout(result):
                return None
            self._views[result.id] = (Value(owned=True), 0)
        try:
            literals = {
                "function": known[1] or known[2],
                "arguments": [ast.literal_eval(a) for a in call.args[len(operands) :]],
                "keywords": {
                    key: ast.literal_eval(value) for key, value in keywords.items()
                },
            }
        except ValueError:
            return None
        args = [*operands, result]
        views = [self._view(arg) for arg in args]
        pointers = {
            at: (v[0], v[1]) for at, v in enumerate(views) if v and v[1] is not None
        }
        if len(pointers) < len(args):
            return None
        for position, (value, _) in pointers.items():
            value.use(call.lineno, reads=position < len(operands))
        library = Library(literals, [*map(self._layout, args)], device, allocation)
        self._runs[-1].append(Launch(library, call, statement, args, pointers))
        return last  # type: ignore[no-any-return]

    def _weight_gradient(
        self, statement: Any, block: list[Any], device: torch.device
    ) -> None:
        """Add this call as a run, since the input's gradient needs its operands."""
        call: Any = getattr(statement, "value", None)
        if callee(call) != CONVOLUTION_BACKWARD or call.lineno != call.end_lineno:
            return
        try:
            name = statement.targets[0].id
            values = map(ast.literal_eval, call.args[3:])
            keywords = dict(zip(BACKWARD_KEYWORDS, values, strict=True))
        except (AttributeError, ValueError):
            return
        later = (
            it for it in block if it.lineno > call.lineno and type(it) is ast.Assign
        )
        pick = next((it for it in later if ast.unparse(it.value) == f"{name}[1]"), None)
        operands, wanted = call.args[:3], keywords["output_mask"]
        views = [self._view(operand) for operand in operands]
        pointers = {
            at: (v[0], v[1]) for at, v in enumerate(views) if v and v[1] is not None
        }
        layout = pick and self._layout(pick.targets[0])
        if not (pick and layout) or len(pointers) < len(operands) or wanted[2]:
            return
        pointers[3] = Value(owned=True, uses=[call.lineno], escapes=[pick.lineno]), 0
        texts = [*map(ast.unparse, call.args[:-1])]
        first = f"{CONVOLUTION_BACKWARD}({', '.join(texts)}, {INPUT_ONLY})[0]"
        empty = f"_kernelopt_empty({texts[0]}, {layout})"
        literals = {
            "function": CONVOLUTION_BACKWARD.removeprefix("torch."),
            "arguments": [],
            "keywords": {**keywords, "output_mask": WEIGHT_ONLY},
        }
        layouts = [*map(self._layout, operands), layout]
        allocation = f"{name} = ({first if wanted[0] else None}, {empty}, None)"
        library = Library(literals, layouts, device, allocation)
        args = [*operands, pick.value]
        self._runs.append([Launch(library, call, statement, args, pointers)])

    def _bookkeeping(self, statement: ast.stmt) -> bool:
        """Follow a statement that touches no contents, which a launch may move past."""
        if isinstance(statement, ast.Expr):
            return callee(statement.value) in SHAPE_CHECKS
        if not isinstance(statement, ast.Assign) or not isinstance(
            statement.targets[0], ast.Name
        ):
            return False
        name = statement.targets[0].id
        source: Any = statement.value
        if callee(source) in ("empty_strided_cuda", "empty_strided_cpu"):
            self._views[name] = (Value(owned=True), 0)
            self._layouts[name] = _layout_text(source.args[:2])
        elif ast.unparse(source) == f"copy_if_misaligned({name})":
            # This holds for an input that was only unpacked.
            return name not in self._views or len(self._views[name][0].uses) <= 1
        elif view := self._view(source):
            self._layouts[name] = self._layout(source)
            if self.lines[statement.lineno - 1].endswith("# reuse"):
                view = (
                    Value(owned=True, previous=view[0], takeover=statement),
                    view[1],
                )
            self._views[name] = view
        else:
            is_size = isinstance(source, ast.BinOp) and not re.search(
                r"\b(buf|arg|primals|tangents)", ast.unparse(source)
            )
            return is_size or callee(source) == "get_raw_stream"
        return True

    def _opaque(self, statement: ast.stmt) -> None:
        call: Any = getattr(statement, "value", None)
        # cuBLAS and cuDNN keep no view of their arguments, and own their results.
        library = callee(call).startswith("extern_kernels.")
        out = [k.value for k in call.keywords if k.arg == "out"] if library else []
        overwritten = {id(name) for node in out for name in names_in(node)}
        for name in sorted(
            names_in(statement), key=lambda name: isinstance(name.ctx, ast.Store)
        ):
            if isinstance(name.ctx, ast.Store):
                self._views[name.id] = (
                    Value(owned=library, uses=[statement.lineno]),
                    0,
                )
            elif name.id in self._views:
                value = self._views[name.id][0]
                value.use(statement.lineno, reads=id(name) not in overwritten)
                if not library:
                    value.resolved().escapes.append(statement.lineno)


def _layout_text(size_and_stride: Sequence[ast.expr]) -> str:
    return ", ".join(map(ast.unparse, size_and_stride))


def _declared_layouts(function: ast.FunctionDef) -> dict[str, str]:
    layouts = {}
    check: Any
    for check in ast.walk(function):
        if callee(check) in ("assert_size_stride", "assert_tensor_metadata"):
            layouts[ast.unparse(check.args[0])] = _layout_text(check.args[1:3])
        elif callee(check) == "assert_size_stride_grouped":
            for name, *layout in zip(
                *(group.elts for group in check.args[:3]), strict=True
            ):
                layouts[ast.unparse(name)] = _layout_text(layout)
    return layouts
