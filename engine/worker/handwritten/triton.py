"""Adapts the worker to `@triton.jit` kernels."""

import ast
import contextlib
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any
from unittest import mock

import triton
import triton.language as tl
from triton.runtime.jit import KernelInterface

from kernelopt.engine.core import float64, syntax
from kernelopt.engine.core.recording import Call, Launch
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.handwritten import adapter, facts, sites, switch
from kernelopt.engine.worker.measure.watch import describe_launch
from kernelopt.engine.worker.recording.arguments import Arguments
from kernelopt.engine.worker.system import sources, variants
from kernelopt.engine.worker.system.launches import JIT_TYPES

MAX_WARPS = 32
NARROW_TYPES = (tl.float32, tl.float16, tl.bfloat16)


def load_function(module: ModuleType, file: Path, call: Call) -> Callable[..., Any]:
    return variants.load_undecorated(module, file, call.function)


def strip_edits(function: Callable[..., Any], root: Path, call: Call) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        # It may call launching functions of other files, which have edits of their own.
        modules = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        users = [scope for scope in modules if str(scope.get("__file__")).startswith(str(root))]
        with switch.suspend([function.__globals__, *users]):
            return function(*args, **kwargs)

    return run


def shares_code(function: Callable[..., Any], one: Arguments, other: Arguments) -> bool:
    return True


def fingerprint(module: ModuleType, file: Path, name: str) -> str:
    launcher = variants.load_undecorated(module, file, name)
    scope = launcher.__globals__
    return str(scope["_kernelopt_fingerprint"](launcher.__code__, scope))


def watch(listener: adapter.Listener) -> contextlib.AbstractContextManager[object]:
    """Hook `kernel[grid]`, which comes before any autotuner, however that is subclassed."""
    stock = KernelInterface.__getitem__

    def subscript(kernel: Any, grid: Any) -> Any:
        jit, launch = sites.unwrap(kernel)[-1], stock(kernel, grid)
        if not isinstance(jit, JIT_TYPES):
            return launch
        if (path := listener.locate(jit.fn.__code__.co_filename)) is None:
            return launch
        frame = sys._getframe(1)

        def watched(*args: Any, **kwargs: Any) -> Any:
            def run() -> tuple[Launch, Any]:
                found, result = _observe(frame, path, kernel, grid, lambda: launch(*args, **kwargs))
                if found.site:
                    passed = tuple(sorted({*_jit_functions([*args, *kwargs.values()], listener)}))
                    found = replace(found, site=replace(found.site, jit_functions=passed))
                return found, result

            listener.note_arguments((args, kwargs))
            return listener.launch(frame, run)

        return watched

    return mock.patch.object(KernelInterface, "__getitem__", subscript)


def _jit_functions(value: Any, listener: adapter.Listener) -> Iterator[tuple[str, str]]:
    """Yield the path and name of each of the checkout's jit functions in a value."""
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from _jit_functions(item, listener)
    elif isinstance(value, JIT_TYPES) and (path := listener.locate(value.fn.__code__.co_filename)):
        yield path, value.fn.__name__


def _observe(
    frame: FrameType, path: str, kernel: Any, grid: Any, launch: Callable[[], Any]
) -> tuple[Launch, Any]:
    jit = sites.unwrap(kernel)[-1]
    run, sent = jit.run, []

    def spy(*args: Any, **kwargs: Any) -> Any:
        sent.append((args, kwargs))
        return run(*args, **kwargs)

    with mock.patch.object(jit, "run", spy):
        result = launch()
    described = Launch("triton", path, jit.fn.__name__)
    try:
        if not sent or "." in jit.fn.__qualname__:
            raise facts.Uneditable("define it at the top level of its file")
        args, kwargs = sent[-1]
        named = {**dict(zip(jit.arg_names, args, strict=False)), **kwargs}
        job = describe_launch(jit.fn, args, kwargs).job
        described = replace(
            described, step=job.step, composites=job.composites, was_tuning=len(sent) > 1
        )
        return replace(described, site=sites.describe(frame, kernel, grid, named)), result
    except facts.Uneditable as error:
        return replace(described, obstacle=str(error)), result
    except (TypeError, KeyError, ValueError) as error:  # the user's command must go on
        return replace(described, obstacle=f"its launch cannot be described ({error})"), result


def use_float64(folder: Path) -> contextlib.AbstractContextManager[object]:
    """Make each launch run a copy of its kernel in which every float type is float64."""
    stock = KernelInterface.__getitem__

    def subscript(kernel: Any, grid: Any) -> Any:
        *wrappers, jit = sites.unwrap(kernel)

        def run_wide(*args: Any, **kwargs: Any) -> Any:
            kwargs = {name: _widen_value(value, folder) for name, value in kwargs.items()}
            if "dot(" not in inspect.getsource(jit.fn):  # or it spills, and compiles for minutes
                roomy = {"num_warps": MAX_WARPS, "num_stages": 1}
                kwargs |= {name: roomy[name] for name in roomy.keys() - jit.arg_names}
            wide = _widen_kernel(jit, folder)
            return wide.run(*(_widen_value(arg, folder) for arg in args), **kwargs)

        def launch(*args: Any, **kwargs: Any) -> Any:
            with contextlib.ExitStack() as stack:
                stack.enter_context(compat.disable_torch_function())
                stack.enter_context(mock.patch.object(jit, "run", run_wide))
                for tuner in (each for each in wrappers if hasattr(each, "best_config")):
                    stack.enter_context(mock.patch.object(tuner, "configs", [tuner.best_config]))
                return stock(kernel, grid)(*args, **kwargs)

        return launch

    return mock.patch.object(KernelInterface, "__getitem__", subscript)


def _widen_value(value: Any, folder: Path) -> Any:
    plain = value.value if isinstance(value, tl.constexpr) else value
    if isinstance(plain, JIT_TYPES) and not plain.fn.__module__.startswith("triton."):
        return _widen_kernel(plain, folder)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_widen_value(item, folder) for item in value)
    if isinstance(plain, tl.dtype) and plain in NARROW_TYPES:
        return tl.float64 if plain is value else tl.constexpr(tl.float64)
    return value


_wide_copies: dict[object, Any] = {}


def _widen_kernel(jit: Any, folder: Path) -> Any:
    if jit.fn in _wide_copies:
        return _wide_copies[jit.fn]
    source = textwrap.dedent(inspect.getsource(jit.fn))
    if any(construct in source for construct in float64.NO_FLOAT64_CONSTRUCTS):
        raise TypeError(f"{jit.fn.__name__} has no float64 form")
    [node] = ast.parse(source).body
    assert isinstance(node, ast.FunctionDef)
    node.decorator_list = []
    float64.widen_function(node)
    scope = {**jit.fn.__globals__, "tl": tl}
    for name in syntax.find_names(node) & scope.keys():
        scope[name] = _widen_value(scope[name], folder)
    file = sources.write_kernel_file(folder, ast.unparse(node))
    exec(compile(file.read_bytes(), str(file), "exec"), scope)
    return _wide_copies.setdefault(jit.fn, triton.jit(scope[node.name]))
