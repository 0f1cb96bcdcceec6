"""Compiles an entry's kernels, and generates the function that launches them."""

import importlib.util
import re
import sys
import threading
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .gpus import capability_of, count_multiprocessors
from .text import digest

_IMPORTING = threading.Lock()


def cdiv(numerator: int, denominator: int) -> int:
    return -(numerator // -denominator)


def import_kernels(path: Path) -> Any:
    """Run a kernel file, and the files beside it that it imports, as they are now.

    They get a package of their own, which is then forgotten, so that no other folder's
    file, and no earlier text, can stand in for one of them.
    """
    package = ModuleType(f"kernelopt_{digest(str(path))}")
    package.__path__ = [str(path.parent)]
    name = package.__name__
    spec: Any = importlib.util.spec_from_file_location(f"{name}.{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    with _IMPORTING:
        sys.path_importer_cache.pop(str(path.parent), None)
        sys.modules[name] = package
        try:
            spec.loader.exec_module(module)
        finally:
            for loaded in [each for each in [*sys.modules] if each.startswith(name)]:
                del sys.modules[loaded]
    return module


def _constants(step: dict[str, Any]) -> dict[str, Any]:
    """Return the step's constants, with the tuples that JSON has turned into lists."""
    return {name: _restore_tuples(it) for name, it in step["constants"].items()}


def _restore_tuples(value: Any) -> Any:
    return tuple(map(_restore_tuples, value)) if isinstance(value, list) else value


def compile_step(function: Any, step: dict[str, Any], capability: int) -> Any:
    import triton
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
    from triton.backends.compiler import GPUTarget

    # With Inductor's assembler, the binary is the one that was verified.
    _set_triton_ptxas_path()
    types = {argument["name"]: argument["type"] for argument in step["arguments"]}
    hints = {
        (function.arg_names.index(argument["name"]),): [["tt.divisibility", 16]]
        for argument in step["arguments"]
        if argument["divisible"]
    }
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    source = triton.compiler.ASTSource(function, signature, _constants(step), hints)
    return triton.compile(source, GPUTarget("cuda", capability, 32), step["options"])


def _load_step(
    function: Any, step: dict[str, Any], device: torch.device
) -> Callable[..., None]:
    """Returns `launch(grid_x, grid_y, grid_z, stream, *arguments)`."""
    if device.type == "cpu":
        names = [argument["name"] for argument in step["arguments"]]
        return lambda x, y, z, stream, *arguments: function[x, y, z](
            **dict(zip(names, arguments, strict=True)), **_constants(step)
        )
    from torch._inductor.runtime import static_triton_launcher

    compiled = compile_step(function, step, capability_of(device) or 0)
    if any(argument.get("rows") for argument in step["arguments"]):
        from . import descriptors

        return descriptors.load(compiled, step, device)
    compiled._cubin_path = next(
        p for p in compiled.metadata_group.values() if p.endswith(".cubin")
    )
    kernel = static_triton_launcher.StaticallyLaunchedCudaKernel(compiled)
    with torch.cuda.device(device):
        kernel.load_kernel(device.index)
    return kernel.run


def _write_scratch(plan: dict[str, Any], *, is_pooled: bool) -> list[str]:
    """Return the lines that allocate the scratch. In a pool, each is an address."""
    if not is_pooled:
        line = "{name} = allocate({numel}, dtype=torch.{dtype}, device=device)"
        return [line.format_map(scratch) for scratch in plan["scratch"]]
    # Each allocation would cost the host about half as much as a launch.
    sizes = [
        f"cdiv(({it['numel']}) * {getattr(torch, it['dtype']).itemsize}, 512) * 512"
        for it in plan["scratch"]
    ]
    lines = (
        [f"arena = empty(({' + '.join(sizes)},), (1,), torch.uint8)"] if sizes else []
    )
    start = "arena.data_ptr()"
    for scratch, size in zip(plan["scratch"], sizes, strict=True):
        lines.append(f"{scratch['name']} = {start}")
        start = f"{scratch['name']} + {size}"
    return lines


def _write_value(argument: dict[str, Any], addresses: Collection[str] | None) -> str:
    """Return an argument's code. On a GPU, `addresses` names the pooled buffers."""
    value = str(argument["value"])
    if not argument["type"].startswith(("*", "tensordesc<")):
        return value
    if addresses is not None and value not in addresses:
        value += ".data_ptr()"  # given a tensor, the launcher would ask the driver
    if not (rows := argument.get("rows")):
        return value
    matrix = f"{value}, {rows[0]}, {rows[1]}"
    if addresses is None:
        return f"descriptor({argument['type']!r}, {matrix})"
    return f"({matrix})"


def load_plan(
    plan: dict[str, Any], path: Path, device: torch.device
) -> Callable[..., None]:
    """Compile a plan for the device, and return `launch(stream, pointers, sizes)`."""
    return join_steps(plan, load_steps(plan, path, device), device)


def load_steps(plan: dict[str, Any], path: Path, device: torch.device) -> list[Any]:
    kernels = import_kernels(path)
    return [
        _load_step(getattr(kernels, step["kernel"]), step, device)
        for step in plan["steps"]
    ]


def join_steps(
    plan: dict[str, Any], loaded: list[Any], device: torch.device, allocate: Any = None
) -> Callable[..., None]:
    """Generate the function that allocates a plan's scratch and launches its steps."""
    on_gpu = device.type == "cuda"
    # Inductor's allocator is in the CPU's caches by then, where `torch.empty` is cold.
    empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
    scope: dict[str, Any] = {"torch": torch, "cdiv": cdiv, "empty": empty}
    scope |= {"allocate": allocate or torch.empty, "device": device}
    scope["multiprocessors"] = count_multiprocessors(device)
    if any(it.get("rows") for step in plan["steps"] for it in step["arguments"]):
        from .descriptors import describe

        scope["descriptor"] = describe
    is_pooled = on_gpu and not allocate and not plan.get("library")
    body = _write_scratch(plan, is_pooled=is_pooled)
    pooled = [scratch["name"] for scratch in plan["scratch"] if is_pooled]
    if call := plan.get("library"):
        from .library import call_library

        # The call comes first, and its result is one more scratch buffer.
        scope |= {"call_library": call_library, "call": call}
        views = (
            f"{v['buffer']}.as_strided({v['shape']}, {v['stride']})"
            for v in call["operands"]
        )
        result = f"call_library(call, [{', '.join(views)}]).contiguous()"
        body.append(f"{call['result']['buffer']} = {result}")
    for index, step in enumerate(plan["steps"]):
        scope[f"step{index}"] = loaded[index]
        addresses = pooled if on_gpu else None
        values = [_write_value(argument, addresses) for argument in step["arguments"]]
        passed = ", ".join([*step["grid"], "stream", *values])
        used = set(re.findall(r"\w+", passed))
        body += [f"{k} = {v!r}" for k, v in _constants(step).items() if k in used]
        body.append(f"step{index}({passed})")
    code = re.sub(r"\b([pn])(\d+)\b", r"\1[\2]", "\n    ".join([*body, "return"]))
    exec(f"def launch(stream, p, n):\n    {code}", scope)
    launch: Callable[..., None] = scope["launch"]
    return launch
