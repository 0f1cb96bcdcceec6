"""Swaps verified kernels into `torch.compile`. kernelopt copies this file, byte for byte.

Inductor loads every compiled graph as a Python wrapper that allocates buffers and launches
kernels. `activate` hooks that load, finds the windows of launches whose guard is in the
`manifest.json` beside this file, and edits those lines. Inductor's caches keep the stock source.
On any mismatch the compiler's own kernels run.

KERNELOPT_DISABLE=1 turns it off. KERNELOPT_STRICT=1 makes a mismatch an error.
"""

import ast
import hashlib
import importlib.util
import json
import logging
import operator
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

MANIFEST_VERSION = 1
REPLACEABLE = ("pointwise", "reduction", "persistent_reduction")
SHAPE_CHECKS = (
    "assert_alignment",
    "assert_size_stride",
    "assert_size_stride_grouped",
    "assert_tensor_metadata",
)
# The calls that `library-calls: compete` may take over.
LIBRARY = re.compile(
    r"extern_kernels\.(mm|addmm|bmm|baddbmm|convolution)|torch\.(ops\.aten\._scaled_dot_product_"
    r"(?:efficient_attention|flash_attention_for_cpu)\.default)"
)
# A launch or a library call, in whichever of a wrapper's functions.
CALL = re.compile(r"^ +(?:\w+ = )?(\w+\.run|(?:extern_kernels|torch\.ops)[\w.]+)\(", re.MULTILINE)
# A kernel's function, without its name.
BODY = re.compile(r"\ndef triton_\w*(\(.*(?:\n+    .*)+)")
# What torch 2.16 adds to a helper's name: that of its kernel, number and all.
HELPERS_KERNEL = re.compile(r"_triton_(?:poi|red|per)_\w+")

log = logging.getLogger("kernelopt")


class Mismatch(RuntimeError):
    """A replacement does not fit. Raised in strict mode only."""


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]


def _callee(node: ast.AST | None) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def _names(node: ast.AST) -> list[ast.Name]:
    return [name for name in ast.walk(node) if isinstance(name, ast.Name)]


def _is_jitted(node: ast.AST) -> bool:
    decorators = getattr(node, "decorator_list", [])
    return bool(decorators) and ast.unparse(decorators[-1]).startswith("triton.jit")


def _integer(node: ast.AST) -> int | None:
    return node.value if isinstance(node, ast.Constant) and type(node.value) is int else None


def _entries(node: Any) -> dict[str, ast.expr]:
    return {key.value: value for key, value in zip(node.keys, node.values, strict=True)}


def _operations(name: str) -> str:
    return re.sub(r"^triton_(poi_|red_|per_)?|_\d+$", "", name)


def _bodies(source: str) -> set[str]:
    """Cheap stand-ins for the fingerprints of a wrapper's kernels. They authorise nothing."""
    return {_digest(HELPERS_KERNEL.sub("", body)) for body in BODY.findall(source)}


def _capability(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


class Kernel:
    """A Triton kernel as Inductor wrote it."""

    def __init__(self, name: str, source: str, bodies: set[str]) -> None:
        self.name, self.bodies = name, bodies
        functions = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
        lines = source.split("\n")
        self.functions = ["\n".join(lines[f.lineno - 1 : f.end_lineno]) for f in functions]
        main = next(function for function in functions if function.name == name)
        heuristic: Any = main.decorator_list[0]
        self.kind = _callee(heuristic).rpartition(".")[2]
        keywords = {keyword.arg: keyword.value for keyword in heuristic.keywords}
        meta, hints = _entries(keywords["triton_meta"]), _entries(keywords["inductor_meta"])
        device: Any = meta.pop("device")
        card = {keyword.arg: ast.literal_eval(keyword.value) for keyword in device.keywords}
        self.device = torch.device(card["type"], card["index"])
        self.meta = {key: ast.literal_eval(value) for key, value in meta.items()}
        self.grid_type = ast.literal_eval(hints["grid_type"])
        self.parameters = [arg.arg for arg in main.args.args if arg.annotation is None]
        mutated = ast.literal_eval(hints["mutated_arg_names"])
        self.writes = {p for p in self.parameters if p in mutated or not p.startswith("in_ptr")}
        stores = [node for node in ast.walk(main) if _callee(node) == "tl.store"]
        targets = {id(name) for store in stores for name in _names(store.args[0])}  # type: ignore[attr-defined]
        self.reads = {name.id for name in _names(main) if id(name) not in targets}
        self.fingerprint = _digest(
            [function.replace(name, "kernel") for function in self.functions],
            [self.kind, self.grid_type, repr(self.meta), sorted(mutated)],
            [card["type"], card["cc"]],
        )
        self.operations = _operations(name)

    def takes_pointer(self, parameter: str) -> bool:
        return bool(self.meta["signature"][parameter].startswith("*"))


class Library:
    """A cuBLAS, cuDNN or attention call, seen as a kernel whose last argument is its result."""

    def __init__(
        self, call: dict[str, Any], layouts: list[str], device: torch.device, allocation: str = ""
    ) -> None:
        self.call, self.layouts, self.device = call, layouts, device
        self.allocation = allocation  # a statement that makes the result, if the call would
        self.operations = call["function"]
        self.parameters = [*(f"operand {at}" for at in range(1, len(layouts))), "the result"]
        self.reads, self.writes = set(self.parameters[:-1]), {self.parameters[-1]}

    @cached_property
    def fingerprint(self) -> str:
        return _digest(self.call, self.layouts, _capability(self.device))

    def run(self, *tensors: torch.Tensor, stream: int) -> None:
        *operands, result = tensors
        if self.allocation:
            result.copy_(call_library(self.call, operands))
        else:
            call_library(self.call, operands, out=result)


def call_library(call: dict[str, Any], operands: Sequence[torch.Tensor], **out: Any) -> Any:
    function = operator.attrgetter(call["function"])(torch)
    result = function(*operands, *call["arguments"], **call["keywords"], **out)
    return result[0] if isinstance(result, tuple) else result


def allows_tf32(function: str, tensor: torch.Tensor) -> bool:
    backends: Any = torch.backends
    flags = backends.cudnn.conv if function == "convolution" else backends.cuda.matmul
    return tensor.is_cuda and tensor.dtype == torch.float32 and flags.fp32_precision == "tf32"


def _is_as_verified(call: dict[str, Any], tensors: Sequence[Any], device: torch.device) -> bool:
    """What a wrapper's source does not say of a library call."""
    for view, tensor in zip((*call["operands"], call["result"]), tensors, strict=True):
        found = [list(tensor.shape), tensor.dtype, tensor.device.type]
        if found != [view["shape"], getattr(torch, view["dtype"]), device.type]:
            return False
        strides = zip(view["shape"], view["stride"], tensor.stride(), strict=True)
        is_misaligned = view["is_aligned"] and tensor.data_ptr() % 16
        if is_misaligned or any(size > 1 and old != new for size, old, new in strides):
            return False
    return bool(call["allows_tf32"] == allows_tf32(call["function"], tensors[0]))


@dataclass(eq=False)
class Value:
    """What one buffer holds, from its allocation until Inductor recycles the memory."""

    owned: bool  # no code outside the wrapper can see it
    uses: list[int] = field(default_factory=list)  # lines that touch its contents
    escapes: list[int] = field(default_factory=list)  # lines that may keep a view of it
    previous: "Value | None" = None  # whose memory it took over
    takeover: ast.Assign | None = None
    in_place: bool = False  # it took over the contents too

    def resolved(self) -> "Value":
        return self.previous.resolved() if self.in_place and self.previous else self

    def may_succeed(self, others: Sequence["Value"]) -> bool:
        """Whether its memory was one of theirs before, or has views that cannot be followed."""
        earlier = self.previous
        while earlier and earlier.owned and not earlier.escapes and earlier not in others:
            earlier = earlier.previous
        return earlier is not None

    def use(self, line: int, *, reads: bool) -> None:
        if reads and self.previous and not self.uses:
            self.in_place = True
        if self.in_place and self.previous:
            self.previous.use(line, reads=reads)
        self.uses.append(line)


@dataclass(eq=False)
class Launch:
    kernel: Kernel | Library
    call: ast.Call
    statement: ast.stmt
    args: list[ast.expr]
    pointers: dict[int, tuple[Value, int]]  # argument position: value and offset


class Window:
    """Consecutive launches, and the contract that a replacement for them must keep."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        self.launches = launches
        self.first, self.last = launches[0].call.lineno, launches[-1].call.lineno
        self.values: list[Value] = []
        self.written: set[int] = set()
        # Where each is first passed: (launch, argument position). No two sizes are taken to be
        # equal, not even under one name, since Inductor reassigns names between launches.
        self.pointers: dict[tuple[int, int], tuple[int, int]] = {}  # by value and offset
        self.sizes: list[tuple[int, int]] = []
        self.arguments = [
            [self._name(step, position) for position in range(len(launch.args))]
            for step, launch in enumerate(launches)
        ]
        self.family = _digest([launch.kernel.operations for launch in launches])
        self.libraries = [at for at, it in enumerate(launches) if isinstance(it.kernel, Library)]

    def _name(self, step: int, position: int) -> str:
        launch = self.launches[step]
        if position not in launch.pointers:
            text = ast.unparse(launch.args[position])
            if text.isdigit():
                return text
            self.sizes.append((step, position))
            return f"n{len(self.sizes) - 1}"
        value, offset = launch.pointers[position]
        if (value := value.resolved()) not in self.values:
            self.values.append(value)
        pointer = (self.values.index(value), offset)
        if launch.kernel.parameters[position] in launch.kernel.writes:
            self.written.add(pointer[0])
        self.pointers.setdefault(pointer, (step, position))
        return f"p{list(self.pointers).index(pointer)}"

    def is_input(self, index: int) -> bool:
        value = self.values[index]
        return not value.owned or min(value.uses) < self.first

    def is_output(self, index: int) -> bool:
        value = self.values[index]
        needed = not value.owned or bool(value.escapes) or max(value.uses) > self.last
        return index in self.written and needed

    @cached_property
    def guard(self) -> str:
        """Equal guards mean the same code on the same pattern of memory."""
        return _digest(
            [launch.kernel.fingerprint for launch in self.launches],
            [self.arguments, list(self.pointers)],
            [(self.is_input(i), self.is_output(i)) for i in range(len(self.values))],
        )

    @property
    def bodies(self) -> tuple[str, ...]:
        kernels = [it.kernel for it in self.launches if isinstance(it.kernel, Kernel)]
        return tuple(sorted({body for kernel in kernels for body in kernel.bodies}))

    @property
    def suspects(self) -> dict[int, int]:
        """Buffers that could share memory with a written one, unseen by the guard.

        Each comes with one of its pointers.
        """
        exposed = [not v.owned or any(at < self.last for at in v.escapes) for v in self.values]
        if not any(exposed[index] for index in self.written):
            return {}
        return {
            index: pointer
            for pointer, (index, _) in enumerate(self.pointers)
            if exposed[index] or self.values[index].may_succeed(())
        }


class Wrapper:
    """Follows the buffers through a wrapper's straight-line code."""

    def __init__(self, source: str) -> None:
        self.lines = source.split("\n")
        self.tree = ast.parse(source)
        self._kernels: dict[str, Kernel] = {}
        self._runs: list[list[Launch]] = []
        for variable, name, text, as_written in self._definitions():
            if any(f"@triton_heuristics.{kind}(" in text for kind in REPLACEABLE):
                self._kernels[f"{variable}.run"] = Kernel(name, text, _bodies(as_written))
        for function in ast.walk(self.tree):
            if isinstance(function, ast.FunctionDef) and not _is_jitted(function):
                self._views: dict[str, tuple[Value, int | None]] = {}
                self._reads = Counter(n.id for n in _names(function) if type(n.ctx) is ast.Load)
                self._layouts = _declared_layouts(function)
                self._follow(function.body, torch.device("cpu"))

    def _definitions(self) -> Iterator[tuple[str, str, str, str]]:
        """Each kernel's variable, its name, its source with its helpers, and its lines here."""
        helpers: list[str] = []
        node: Any
        for node in self.tree.body:
            start = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
            text = "\n".join(self.lines[start - 1 : node.end_lineno])
            if isinstance(node, ast.Assign) and _callee(node.value) == "async_compile.triton":
                name, source = (argument.value for argument in node.value.args[:2])  # type: ignore[attr-defined]
                yield ast.unparse(node.targets[0]), name, source, text
            elif _is_jitted(node) and len(node.decorator_list) == 1:
                helpers.append(text)
            elif _is_jitted(node):  # torch 2.16 defines each kernel here, after its own helpers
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
        block = [statement for statement in block if not isinstance(statement, ast.Delete)]
        for statement, following in zip(block, [*block[1:], None], strict=False):
            if isinstance(statement, ast.With):
                card = re.search(r"cuda\._DeviceGuard\((\d+)", ast.unparse(statement.items[0]))
                self._follow(statement.body, torch.device("cuda", int(card[1])) if card else device)
            elif statement is taken or self._launch(statement) or self._bookkeeping(statement):
                continue
            elif last := self._library(statement, following, device):
                taken = last
                continue
            else:
                self._opaque(statement)
            self._runs.append([])

    def _view(self, node: ast.AST) -> tuple[Value, int | None] | None:
        if isinstance(node, ast.Name):
            return self._views.setdefault(node.id, (Value(owned=False), 0))
        if not isinstance(node, ast.Call) or _callee(node) != "reinterpret_tensor":
            return None
        base, shift = self._view(node.args[0]), _integer(node.args[3])
        return base and (base[0], None if base[1] is None or shift is None else base[1] + shift)

    def _launch(self, statement: ast.stmt) -> bool:
        call: Any = statement.value if isinstance(statement, ast.Expr) else None
        kernel = self._kernels.get(_callee(call))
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
        is_view = _callee(node) == "reinterpret_tensor"
        return _layout_text(node.args[1:3]) if is_view else self._layouts.get(node.id, "")

    def _library(self, statement: Any, following: Any, device: torch.device) -> ast.stmt | None:
        """Gives the last statement that belongs to the call."""
        call: Any = getattr(statement, "value", None)
        if not (known := LIBRARY.fullmatch(_callee(call))) or call.lineno != call.end_lineno:
            return None
        operands = [a for a in call.args if not isinstance(a, (ast.Constant, ast.UnaryOp))]
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        result, last, allocation = keywords.pop("out", None), statement, ""
        if isinstance(statement, ast.Assign):
            name = ast.unparse(statement.targets[0])
            if known[2]:  # attention gives a tuple, of which only the first may be needed
                picks = isinstance(following, ast.Assign) and ast.unparse(following.value)
                if picks != f"{name}[0]" or self._reads[name] > 1:
                    return None
                last = following
            result = last.targets[0]
            empty = f"{ast.unparse(operands[0])}.new_empty_strided({self._layout(result)})"
            allocation = f"{ast.unparse(result)} = {empty}"
            allocation += f"; {name} = ({ast.unparse(result)},)" if known[2] else ""
            if not self._layout(result):
                return None
            self._views[result.id] = (Value(owned=True), 0)
        try:
            literals = {
                "function": known[1] or known[2],
                "arguments": [ast.literal_eval(a) for a in call.args[len(operands) :]],
                "keywords": {key: ast.literal_eval(value) for key, value in keywords.items()},
            }
        except ValueError:
            return None
        args = [*operands, result]
        views = [self._view(arg) for arg in args]
        pointers = {at: (v[0], v[1]) for at, v in enumerate(views) if v and v[1] is not None}
        if len(pointers) < len(args):
            return None
        for position, (value, _) in pointers.items():
            value.use(call.lineno, reads=position < len(operands))
        library = Library(literals, [*map(self._layout, args)], device, allocation)
        self._runs[-1].append(Launch(library, call, statement, args, pointers))
        return last  # type: ignore[no-any-return]

    def _bookkeeping(self, statement: ast.stmt) -> bool:
        """Statements that touch no tensor's contents, so that a launch may move past them."""
        if isinstance(statement, ast.Expr):
            return _callee(statement.value) in SHAPE_CHECKS
        if not isinstance(statement, ast.Assign) or not isinstance(statement.targets[0], ast.Name):
            return False
        name, source = statement.targets[0].id, statement.value
        if _callee(source) in ("empty_strided_cuda", "empty_strided_cpu"):
            self._views[name] = (Value(owned=True), 0)
            self._layouts[name] = _layout_text(source.args[:2])  # type: ignore[attr-defined]
        elif ast.unparse(source) == f"copy_if_misaligned({name})":  # of an input only unpacked
            return name not in self._views or len(self._views[name][0].uses) <= 1
        elif view := self._view(source):
            self._layouts[name] = self._layout(source)
            if self.lines[statement.lineno - 1].endswith("# reuse"):
                view = (Value(owned=True, previous=view[0], takeover=statement), view[1])
            self._views[name] = view
        else:
            is_size = isinstance(source, ast.BinOp) and not re.search(
                r"\b(buf|arg|primals|tangents)", ast.unparse(source)
            )
            return is_size or _callee(source) == "get_raw_stream"
        return True

    def _opaque(self, statement: ast.stmt) -> None:
        call: Any = getattr(statement, "value", None)
        # cuBLAS and cuDNN calls keep no view of their arguments, and own their results.
        library = _callee(call).startswith("extern_kernels.")
        out = [k.value for k in call.keywords if k.arg == "out"] if library else []
        overwritten = {id(name) for node in out for name in _names(node)}
        for name in sorted(_names(statement), key=lambda name: isinstance(name.ctx, ast.Store)):
            if isinstance(name.ctx, ast.Store):
                self._views[name.id] = (Value(owned=library, uses=[statement.lineno]), 0)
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
        if _callee(check) in ("assert_size_stride", "assert_tensor_metadata"):
            layouts[ast.unparse(check.args[0])] = _layout_text(check.args[1:3])
        elif _callee(check) == "assert_size_stride_grouped":
            for name, *layout in zip(*(group.elts for group in check.args[:3]), strict=True):
                layouts[ast.unparse(name)] = _layout_text(layout)
    return layouts


def cdiv(numerator: int, denominator: int) -> int:
    return -(numerator // -denominator)


def import_kernels(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"kernelopt_{_digest(str(path))}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def compile_step(function: Any, step: dict[str, Any], capability: int) -> Any:
    import triton
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
    from triton.backends.compiler import GPUTarget

    _set_triton_ptxas_path()  # Inductor's assembler, so that the binary is the one verified
    types = {argument["name"]: argument["type"] for argument in step["arguments"]}
    hints = {
        (function.arg_names.index(argument["name"]),): [["tt.divisibility", 16]]
        for argument in step["arguments"]
        if argument["divisible"]
    }
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    source = triton.compiler.ASTSource(function, signature, step["constants"], hints)
    return triton.compile(source, GPUTarget("cuda", capability, 32), step["options"])


def _load_step(function: Any, step: dict[str, Any], device: torch.device) -> Callable[..., None]:
    """Returns `launch(grid_x, grid_y, grid_z, stream, *arguments)`."""
    if device.type == "cpu":
        names = [argument["name"] for argument in step["arguments"]]
        return lambda x, y, z, stream, *arguments: function[x, y, z](
            **dict(zip(names, arguments, strict=True)), **step["constants"]
        )
    from torch._inductor.runtime.static_triton_launcher import StaticallyLaunchedCudaKernel

    compiled = compile_step(function, step, _capability(device) or 0)
    if any(argument.get("rows") for argument in step["arguments"]):
        # Inductor's launcher knows no descriptors. Triton's takes the constants too, at the end.
        constants = [step["constants"][n] for n in function.arg_names if n in step["constants"]]
        with torch.cuda.device(device):
            compiled._init_handles()
        return lambda x, y, z, stream, *arguments: compiled[x, y, z](
            *arguments, *constants, stream=stream
        )
    compiled._cubin_path = next(p for p in compiled.metadata_group.values() if p.endswith(".cubin"))
    kernel = StaticallyLaunchedCudaKernel(compiled)
    with torch.cuda.device(device):
        kernel.load_kernel(device.index)
    return kernel.run


def _descriptor(buffer: torch.Tensor, rows: list[int], block: list[int]) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    return TensorDescriptor(buffer, rows, [rows[1], 1], block)


def _value(argument: dict[str, Any], device: torch.device) -> str:
    if rows := argument.get("rows"):
        block = argument["type"].partition("[")[2].removesuffix(">")
        return f"descriptor({argument['value']}, {rows}, [{block})"
    if argument["type"].startswith("*") and device.type == "cuda":
        return f"{argument['value']}.data_ptr()"  # for a tensor, the launcher asks the driver
    return str(argument["value"])


def load_plan(
    plan: dict[str, Any], path: Path, device: torch.device, allocate: Any = None
) -> Callable[..., None]:
    """Compiles a plan, and returns `launch(stream, pointers, sizes)`, for the current device."""
    kernels = import_kernels(path)
    # Inductor's own way to allocate is in the CPU's caches by then, where `torch.empty` is cold.
    empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    scope: dict[str, Any] = {"torch": torch, "cdiv": cdiv, "empty": empty}
    scope |= {"allocate": allocate, "device": device}
    scope |= {"descriptor": _descriptor, "call_library": call_library, "call": plan.get("library")}
    allocation = (
        "{name} = allocate({numel}, dtype=torch.{dtype}, device=device)"
        if allocate
        else "{name} = empty(({numel},), (1,), torch.{dtype})"
    )
    body = [allocation.format_map(scratch) for scratch in plan["scratch"]]
    if call := plan.get("library"):  # it comes first, and its result is one more scratch buffer
        views = (f"{v['buffer']}.as_strided({v['shape']}, {v['stride']})" for v in call["operands"])
        result = f"call_library(call, [{', '.join(views)}]).contiguous()"
        body.append(f"{call['result']['buffer']} = {result}")
    for index, step in enumerate(plan["steps"]):
        scope[f"step{index}"] = _load_step(getattr(kernels, step["kernel"]), step, device)
        body += [f"{name} = {value!r}" for name, value in step["constants"].items()]
        values = [_value(argument, device) for argument in step["arguments"]]
        body.append(f"step{index}({', '.join([*step['grid'], 'stream', *values])})")
    code = re.sub(r"\b([pn])(\d+)\b", r"\1[\2]", "\n    ".join([*body, "return"]))
    exec(f"def launch(stream, p, n):\n    {code}", scope)
    launch: Callable[..., None] = scope["launch"]
    return launch


def intercept(edit: Callable[[str, list[str], dict[str, Any]], None]) -> None:
    """Calls `edit(stock_source, lines, module_globals)` for each wrapper that Inductor loads.

    Edits keep every line in its place, so that hooks can be chained.
    """
    from torch._inductor.codecache import PyCodeCache

    load = PyCodeCache.load_by_key_path

    def hook(key: str, path: str, linemap: Any = None, attrs: Any = None, **rest: Any) -> Any:
        if attrs is not None:
            source = Path(path).read_text(encoding="utf-8")
            attrs, lines = {"_kernelopt_stock": source, **attrs}, source.split("\n")
            edit(attrs["_kernelopt_stock"], lines, attrs)
            if (edited := "\n".join(lines)) != source:
                key, path = PyCodeCache.write(edited)
        return load(key, path, linemap, attrs, **rest)

    PyCodeCache.load_by_key_path = staticmethod(hook)  # type: ignore[method-assign]


def _in_order(calls: Sequence[str]) -> str:
    return "".join(f" {_operations(call.removesuffix('.run'))} " for call in calls)


def _could_fit(entries: Sequence[dict[str, Any]], source: str) -> bool:
    """A second glance, since most models have kernels with the same names."""
    if os.environ.get("KERNELOPT_STRICT") == "1":  # only a miss that is certain may raise
        return True
    here = _bodies(source)
    return any(here.issuperset(seen) for entry in entries for seen in entry.get("bodies") or [[]])


def _is_for_gpu(entry: dict[str, Any], device: torch.device) -> bool:
    """A speedup does not carry over to a GPU of another size, such as from an L40S to an L4."""
    if device.type != "cuda":
        return True
    gpu, count = torch.cuda.get_device_properties(device), entry.get("multiprocessors")
    is_alike = gpu.name == entry["gpu"] if count is None else gpu.multi_processor_count == count
    return bool(is_alike and entry["capability"] == _capability(device))


def _admits(entry: dict[str, Any], sizes: list[int]) -> bool:
    ranges, ties = entry["sizes"], entry.get("in_proportion", ())
    return (
        all(low <= n <= high for n, (low, high) in zip(sizes, ranges))  # noqa: B905
        and not any(map(operator.mod, sizes, entry.get("multiples", ())))
        and all(sizes[a] * ranges[b][1] == sizes[b] * ranges[a][1] for a, b in ties)
    )


def _own_memory(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.element_size())
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Runtime:
    """The replacements of one folder. `hits` counts launches, `misses` counts by reason."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.enabled = True
        self.hits: Counter[str] = Counter()
        self.misses: Counter[str] = Counter()
        self._loaded: dict[tuple[int, torch.device], Callable[..., None]] = {}

    def miss(self, reason: str) -> None:
        self.misses[reason] += 1
        if os.environ.get("KERNELOPT_STRICT") == "1":
            raise Mismatch(f"{self.folder}: {reason}")
        if self.misses[reason] == 1:
            log.warning("kernelopt: %s: %s; using the compiler's kernel", self.folder, reason)

    def edit(self, source: str, lines: list[str], scope: dict[str, Any]) -> None:
        if not self.enabled or os.environ.get("KERNELOPT_DISABLE") == "1":
            return
        try:
            if "CppWrapperCodeCache" in source:
                self.miss("cpp_wrapper launches kernels from C++")
            elif "def call(" in source and (entries := self._mentioned_in(source)):
                if _could_fit(entries, source):
                    self._replace(Wrapper(source), entries, lines, scope)
                else:
                    self._miss_by_guard(entries[0])
        except Mismatch:
            raise
        except Exception as error:  # noqa: BLE001 - the host process must go on compiling
            self.miss(f"{type(error).__name__}: {error}")

    @cached_property
    def _entries(self) -> list[dict[str, Any]]:
        import triton

        manifest = json.loads((self.folder / "manifest.json").read_bytes())
        if manifest["version"] != MANIFEST_VERSION:
            raise ValueError(f"the manifest has version {manifest['version']}")
        entries, here = manifest["replacements"], (str(torch.__version__), triton.__version__)
        usable = [entry for entry in entries if (entry["torch"], entry["triton"]) == here]
        if entries and not usable:
            self.miss("nothing was verified for torch {} with triton {}".format(*here))
        return usable

    def _mentioned_in(self, source: str) -> list[dict[str, Any]]:
        """A glance, so that other models' wrappers need not be parsed."""
        called = _in_order(CALL.findall(source))
        return [entry for entry in self._entries if _in_order(entry["replaces"]) in called]

    def _replace(
        self, wrapper: Wrapper, entries: list[Any], lines: list[str], scope: dict[str, Any]
    ) -> None:
        competes = any(entry.get("library") for entry in entries)
        for window in wrapper.windows(max(entry["launches"] for entry in entries), int(competes)):
            kin = [entry for entry in entries if entry["family"] == window.family]
            span, device = slice(window.first - 1, window.last), window.launches[0].kernel.device
            if not kin or lines[span] != wrapper.lines[span]:
                continue
            if not any(_is_for_gpu(entry, device) for entry in self._entries):
                self.miss(f"{kin[0]['file']} was verified on another GPU, {kin[0]['gpu']}")
            elif not (kin := [entry for entry in kin if _is_for_gpu(entry, device)]):
                continue
            elif exact := [entry for entry in kin if entry["guard"] == window.guard]:
                site = f"_kernelopt_site_{window.last}"
                scope[site] = self._site(window, exact)
                _redirect(window, site, lines, scope)
            elif not any(window.guard in entry["left_alone"] for entry in kin):
                self._miss_by_guard(kin[0])

    def _miss_by_guard(self, entry: dict[str, Any]) -> None:
        self.miss(f"{entry['file']} was verified for other shapes, dtypes or another GPU")

    def _load(self, entry: dict[str, Any], device: torch.device) -> Callable[..., None]:
        if (key := (id(entry), device)) not in self._loaded:
            self._loaded[key] = load_plan(entry["plan"], self.folder / entry["file"], device)
        return self._loaded[key]

    def _site(self, window: Window, entries: list[dict[str, Any]]) -> Callable[..., None]:
        device = window.launches[0].kernel.device
        plans = [(entry, self._load(entry, device)) for entry in entries]
        pointers, sizes = list(window.pointers.values()), window.sizes
        suspects = window.suspects
        written = [at for at, buffer in enumerate(suspects) if buffer in window.written]

        def overlaps(tensors: list[torch.Tensor]) -> bool:
            memory = [tensors[at].untyped_storage().data_ptr() for at in suspects.values()]
            return any(memory.count(memory[at]) > 1 for at in written)

        def site(stream: int, *calls: tuple[Any, tuple[Any, ...]]) -> None:
            p = [calls[step][1][position] for step, position in pointers]
            n = [calls[step][1][position] for step, position in sizes]
            for entry, launch in plans:
                if n and not _admits(entry, n):
                    continue
                if window.libraries and not _is_as_verified(
                    entry["library"], calls[window.libraries[0]][1], device
                ):
                    continue
                if len(suspects) < 2 or not overlaps(p):
                    self.hits[entry["file"]] += 1
                    return launch(stream, p, n)
            self.miss(f"{entries[0]['file']} was verified for other sizes, flags or buffers")
            for kernel, arguments in calls:
                kernel.run(*arguments, stream=stream)
            return None

        return site


def _redirect(window: Window, site: str, lines: list[str], scope: dict[str, Any]) -> None:
    """Each launch only sets its arguments aside; the last one calls `site` with them all."""
    held = [f"_kernelopt_call_{launch.call.lineno}" for launch in window.launches]
    for name, launch in zip(held, window.launches, strict=True):
        kernel, line = _callee(launch.call).removesuffix(".run"), " " * launch.statement.col_offset
        if isinstance(library := launch.kernel, Library):
            kernel = f"_kernelopt_library_{launch.call.lineno}"
            scope[kernel] = library
            line += library.allocation and f"{library.allocation}; "
        arguments = ", ".join(map(ast.unparse, launch.args))
        lines[launch.call.lineno - 1] = f"{line}{name} = ({kernel}, ({arguments},))"
    device, calls = window.launches[0].kernel.device, ", ".join(held)
    stream = f"torch._C._cuda_getCurrentRawStream({device.index})" if device.type == "cuda" else 0
    for launch in window.launches:
        if isinstance(launch.kernel, Kernel):
            stream = ast.unparse(launch.call.keywords[0].value)
    lines[window.last - 1] += f"; {site}({stream}, {calls}); del {calls}"
    scope["_kernelopt_own_memory"] = _own_memory
    # A replacement may still be reading a buffer that Inductor recycles within the window.
    for value in window.values:
        takeover = value.takeover
        if takeover and takeover.lineno > window.first and value.may_succeed(window.values):
            view = ast.unparse(takeover.targets[0])
            line = lines[takeover.lineno - 1].removesuffix("# reuse").rstrip()
            lines[takeover.lineno - 1] = f"{line}; {view} = _kernelopt_own_memory({view})"


def active() -> dict[Path, Runtime]:
    """Every folder's runtime in this process, whichever copy of this file made it."""
    from torch._inductor.codecache import PyCodeCache

    if not hasattr(PyCodeCache, "_kernelopt_runtimes"):
        PyCodeCache._kernelopt_runtimes = {}  # type: ignore[attr-defined]
    return PyCodeCache._kernelopt_runtimes  # type: ignore[attr-defined,no-any-return]


def activate(folder: Path | None = None) -> Runtime:
    """Applies the folder's replacements to graphs compiled from now on. Safe to repeat."""
    folder = (folder or Path(__file__).parent).resolve()
    runtime = Runtime(folder)
    if os.environ.get("KERNELOPT_DISABLE") == "1":
        return runtime
    try:
        if active().setdefault(folder, runtime) is runtime:
            intercept(runtime.edit)
        return active()[folder]
    except (ImportError, AttributeError) as error:
        runtime.miss(f"this torch has no place to hook into ({error})")
        return runtime
