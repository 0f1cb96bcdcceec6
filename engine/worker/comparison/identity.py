"""Says what a launch or an operator is, in terms that hold across processes and checkouts."""

import ast
import functools
import hashlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernelopt.engine.core import codec
from kernelopt.engine.core.comparison_protocol import Work, WorkKind
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.system import device
from kernelopt.engine.worker.system.launches import JIT_TYPES
from kernelopt.engine.worker.system.tensors import dtype_name
from kernelopt.runtime.hook import active

ALIGNMENT_BYTES = 16  # of a matrix's rows, for the tensor cores' fastest loads
MATMULS = ("mm", "addmm", "bmm", "baddbmm", "_addmm_activation", "_scaled_mm", "_int_mm")
COPIES = ("clone", "copy_", "_to_copy", "cat", "stack")
SYNCS = ("_local_scalar_dense", "item", "nonzero", "masked_select", "equal", "is_nonzero")
KNOWN_NAMESPACES = ("aten", "prims", "inductor", "inductor_prims", "mkldnn", "profiler")

_ASSIGNED = re.compile(r"^\s*tmp\d+ = (.*)", re.MULTILINE)
_MOVES = re.compile(r"tl\.load\(|tmp\d+\.to\(")


def list_flags() -> list[object]:
    """Return the settings that choose a library's kernels."""
    backends: Any = torch.backends
    cudnn, matmul = backends.cudnn, backends.cuda.matmul
    return [
        *(matmul.fp32_precision, cudnn.conv.fp32_precision, matmul.allow_fp16_accumulation),
        *(cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        torch.are_deterministic_algorithms_enabled(),
    ]


def describe_operator(operator: Any, arguments: object, result: object) -> Work:
    namespace, _, name = str(operator.name()).partition(".")[0].rpartition("::")
    given, made = _list_tensors(arguments), _list_tensors(result)
    reads_gpu, writes_gpu = (any(map(_is_on_gpu, tensors)) for tensors in (given, made))
    # Attention returns its random seed on the host, beside its output, and does not wait.
    waits = reads_gpu and (name in SYNCS or (bool(made) and not writes_gpu))
    kind: WorkKind = "kernel"
    if waits or "synchronize" in name:
        kind = "sync"
    elif namespace not in KNOWN_NAMESPACES:
        kind = "opaque"
    elif "attention" in name:
        kind = "attention"
    elif name in MATMULS and any(map(_is_unaligned, (*given, *made))):
        kind = "unaligned-matmul"
    elif name in MATMULS or "conv" in name:
        kind = "matmul"
    elif name in COPIES:
        kind = "copy"
    return _describe(kind, [name, "matmul" in kind and list_flags()], (arguments, made), name)


def describe_compiled_launch(kernel: Any, arguments: object) -> Work:
    """Describe a launch of one of Inductor's kernels."""
    values = _ASSIGNED.findall(_read_source(kernel.fn))
    is_copy = bool(values) and all(map(_MOVES.match, values))
    return _describe("copy" if is_copy else "kernel", _spell(kernel), arguments)


def describe_launch(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work:
    """Describe a launch of a hand-written kernel."""
    parameters = inspect.signature(kernel.fn).parameters
    named = {name: parameter.default for name, parameter in parameters.items()}
    named |= dict(zip(parameters, args, strict=False)) | kwargs
    if callable(named["grid"]):
        named["grid"] = named["grid"](named)
    return _describe("kernel", _spell(kernel), sorted(named.items()))


def describe_replacement(calls: object) -> Work:
    """Describe a replacement, by the launches that it stands for and by the active folders."""
    return _describe("replacement", [*map(_hash_folder, sorted(active()))], calls)


def _describe(kind: WorkKind, code: object, arguments: object, name: str = "") -> Work:
    digest = codec.digest([code, [*map(_spell, compat.tree_leaves(arguments))]])
    floats = [tensor for tensor in _list_tensors(arguments) if tensor.is_floating_point()]
    if not floats:
        return Work(digest, kind, (), name)
    largest = max(floats, key=_count_bytes)
    return Work(digest, kind, (), name, dtype_name(largest.dtype), _count_bytes(largest))


def _count_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _list_tensors(value: object) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(value) if isinstance(leaf, Tensor)]


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.device.type == device.current().type


def _is_unaligned(tensor: Tensor) -> bool:
    is_matrix = tensor.ndim > 1 and min(tensor.shape[-2:]) > 1
    return is_matrix and max(tensor.stride()[-2:]) * tensor.element_size() % ALIGNMENT_BYTES != 0


def _spell(value: Any) -> str:
    """Return a value without its contents. One that is not known shows its address, so differs."""
    if isinstance(value, Tensor):
        return f"{value.device.type} {value.dtype} {value.shape} {value.stride()}"
    if isinstance(value, JIT_TYPES):
        return " ".join(_spell_with_helpers(value, set()))
    if not isinstance(value, compat.get_autotuner_class()):
        return repr(value)
    if value.custom_kernel:  # its file has its helpers and its configs
        return Path(value.filename).read_text(encoding="utf-8")
    return _parse(_read_source(value.fn))[0]


def _spell_with_helpers(kernel: Any, seen: set[object]) -> Iterator[str]:
    """Yield the kernel's code, and that of the jit functions and constants that it names."""
    seen.add(kernel.fn)
    code, names = _parse(_read_source(kernel))
    yield code
    scope = kernel.fn.__globals__ | inspect.getclosurevars(kernel.fn).nonlocals
    for first, *attributes in names:
        value = scope.get(first)
        for attribute in attributes:
            value = getattr(value, attribute, None) if isinstance(value, ModuleType) else None
        if isinstance(value, JIT_TYPES):
            yield from () if value.fn in seen else _spell_with_helpers(value, seen)
        elif type(value).__name__ in ("constexpr", "dtype", "int", "float", "bool", "str"):
            yield repr(value)


def _read_source(kernel: Any) -> str:
    return getattr(kernel, "src", None) or inspect.getsource(kernel.fn)  # the interpreter has none


@functools.cache
def _parse(source: str) -> tuple[str, list[list[str]]]:
    """Return a function's code without its name and comments, and the dotted names in it."""
    [function] = ast.parse(textwrap.dedent(source)).body
    assert isinstance(function, ast.FunctionDef)
    parts = (function.args, *function.body[bool(ast.get_docstring(function)) :])
    nodes = (node for part in parts for node in ast.walk(part))
    names = {ast.unparse(node) for node in nodes if isinstance(node, (ast.Name, ast.Attribute))}
    return codec.digest([*map(ast.dump, parts)]), [name.split(".") for name in sorted(names)]


@functools.cache
def _hash_folder(folder: Path) -> str:
    files = sorted(file for file in folder.rglob("*") if file.suffix in (".py", ".json"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
