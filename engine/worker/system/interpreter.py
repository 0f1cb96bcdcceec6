"""Runs Inductor's Triton kernels on CPU tensors, by fixing the gaps in Triton's interpreter."""

import ast
import dataclasses
import gc
import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from kernelopt.engine.worker import compat
from kernelopt.engine.worker.system import launches, opaque

MAX_BLOCK = 1 << 14
OBJECTS_BETWEEN_COLLECTIONS = 50_000
TORCH_NAMES = {
    "div_rn": "div",
    "fast_dividef": "div",
    "fast_expf": "exp",
    "fast_logf": "log",
    "fast_tanhf": "tanh",
    "finitef": "isfinite",
    "isfinited": "isfinite",
    "mul_rn": "mul",
    "nearbyint": "round",
    "rint": "round",
    "sqrt_rn": "sqrt",
}
_COMPILERS = ("torch", "triton", "helion", "kernelopt")


class _Driver(launches.OfflineDriver):
    """This tells other code than the compilers that it is on a CPU, or it would call torch.cuda."""

    def get_current_target(self) -> Any:
        target, caller = super().get_current_target(), sys._getframe(1).f_globals.get("__name__")
        is_compiler = str(caller).partition(".")[0] in _COMPILERS
        return target if is_compiler else dataclasses.replace(target, backend="cpu")


def install() -> None:
    config = compat.get_inductor_config()
    config.cpu_backend = "triton"
    config.compile_threads = 1
    np.seterr(all="ignore")
    warnings.filterwarnings("ignore", "Could not find an active CPU backend")
    triton.runtime.driver.set_active(_Driver(90))
    opaque.install()
    _provide_libdevice()
    _fix_arithmetic()
    _fix_loop_bounds()
    _fix_not()
    _fix_float_arguments()
    interpreter.ReduceOps.sum = _sum_pairwise
    # The rest only saves time: the interpreter's cost is per operation, not per element.
    interpreter.ReduceOps.generic_reduce = _reduce_pairwise
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    _skip_unread_overflow_checks()
    _cache_numpy_types()
    _patch_language_once_per_launch()
    _prefer_large_blocks()


def _make_tensor(data: Any, dtype: Any) -> Any:
    kind = tl.block_type(dtype, list(data.shape)) if data.shape else dtype
    return tl.tensor(TensorHandle(np.atleast_1d(data), dtype), kind)


def _provide_libdevice() -> None:
    """Implement libdevice with torch, since the interpreter's functions all return None."""

    def through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
        def call(*values: Any, **options: object) -> Any:
            tensors = [interpreter.interpreter_semantic.to_tensor(value) for value in values]
            result = function(*(torch.from_numpy(np.array(t.handle.data)) for t in tensors)).numpy()
            is_block = any(tensor.type.is_block() for tensor in tensors)
            dtype = tl.int1 if result.dtype == bool else tensors[0].dtype
            return _make_tensor(result if is_block else result.reshape(()), dtype)

        return call

    # C rounds halves away from zero, and torch.round does not.
    for name in set(dir(libdevice)) - {"round"}:
        torch_name = TORCH_NAMES.get(name, name)
        function = getattr(torch, torch_name, None) or getattr(torch.special, torch_name, None)
        if callable(function) and not name.startswith("_"):
            setattr(libdevice, name, through_torch(function))
            setattr(cuda_libdevice, name, through_torch(function))


def _widen(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _as_bfloat16(values: Any) -> Any:
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _fix_arithmetic() -> None:
    """Compute bf16 in fp32, where the interpreter would do integer arithmetic on its bits."""
    builder = InterpreterBuilder
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def cast_impl(self: Any, source: Any, target: Any) -> Any:
        if target.scalar == tl.bfloat16:
            return _as_bfloat16(_widen(source).data)
        return cast(self, _widen(source), target)

    def binary_op(self: Any, left: Any, right: Any, operation: Any) -> Any:
        result = binary(self, _widen(left), _widen(right), operation)
        if result.data.dtype == bool:
            result.dtype = tl.int1  # with its operands' type, a broadcast makes integers of a mask
            return result
        return _as_bfloat16(result.data) if left.dtype.scalar == tl.bfloat16 else result

    builder.cast_impl, builder.binary_op = cast_impl, binary_op
    builder.create_dot = lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest)
    builder.get_bf16 = lambda self, value: _as_bfloat16([value])


def _fix_loop_bounds() -> None:
    """Let scalars bound a loop. They are arrays, which numpy 2.4 refuses to turn into an int."""
    patch = interpreter._patch_lang_tensor

    def patch_tensor(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor


def _fix_float_arguments() -> None:
    """Pass floats as fp32 scalars, as on a GPU. A Python float has no `.to`."""
    convert = interpreter._implicit_cvt

    def convert_floats_too(value: Any) -> Any:
        is_float = isinstance(value, float)
        return _make_tensor(np.array(value, np.float32), tl.float32) if is_float else convert(value)

    interpreter._implicit_cvt = convert_floats_too


def _fix_not() -> None:
    """Make `not` elementwise. Python's gives one False for a block, so an argmax would miss NaN."""
    negation = 'lambda value: value == 0 if hasattr(value, "handle") else not value'

    def visit(self: Any, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Not):
            return node
        return ast.Call(ast.parse(negation, mode="eval").body, [node.operand], [])

    interpreter.ASTTransformer.visit_UnaryOp = visit


def _sum_pairwise(self: Any, tensor: Any) -> Any:
    """Sum pairwise on any axis. Numpy does so only on the last, and elsewhere loses more bits."""
    data = tensor.handle.data
    if self.axis is None:
        return self.to_tensor(data.sum(keepdims=self.keep_dims), tensor.dtype)
    total = np.ascontiguousarray(np.moveaxis(data, self.axis, -1)).sum(-1)
    total = np.expand_dims(total, self.axis) if self.keep_dims else total
    return self.to_tensor(total, tensor.dtype)


def _skip_unread_overflow_checks() -> None:
    """Stop repeating each integer sum in 64 bits, for an assertion that only `debug` makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _cache_numpy_types() -> None:
    """Cache the table of numpy types, which the interpreter rebuilds for each operation."""
    look_up, known = interpreter._get_np_dtype, {}

    def numpy_type(dtype: Any) -> Any:
        if (name := dtype.scalar.name) not in known:
            known[name] = look_up(dtype)
        return known[name]

    interpreter._get_np_dtype = numpy_type


def _patch_language_once_per_launch() -> None:
    """Stop the interpreter from patching all of `tl` again at each call of a jit helper."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes: dict[int, Any] = {}  # by the globals of the function

    def patch_once(function: Any) -> Any:
        if id(function.__globals__) not in scopes:
            scopes[id(function.__globals__)] = patch(function)
        return scopes[id(function.__globals__)]

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def _prefer_large_blocks() -> None:
    autotuner, max_x_block = compat.get_autotuner_class(), compat.get_max_blocks()["X"]
    run = autotuner.run

    def run_few_programs(self: Any, *args: Any, **kwargs: Any) -> Any:
        blocks, numels = self.configs[0].kwargs, self.size_hints or {}
        if "XBLOCK" in blocks and "x" in numels and not self.custom_kernel:
            others = math.prod(numels.values()) // numels["x"]
            fits = min(numels["x"], max_x_block, MAX_BLOCK // others)
            blocks["XBLOCK"] = max(blocks["XBLOCK"], fits)
            # Gate 1 still compiles this config, which takes long with many elements a thread.
            self.configs[0].num_warps = min(32, max(1, fits * others // 32))
        return run(self, *args, **kwargs)

    autotuner.run = run_few_programs


def _reduce_pairwise(self: Any, inputs: Any) -> list[Any]:
    """Combine whole halves of a block. The stock loop takes a millisecond for each element."""
    rank = inputs[0].handle.data.ndim
    tensors, axis = self.unravel(inputs, self.axis)
    arrays = [tensor.handle.data for tensor in tensors]
    while arrays[0].shape[axis] > 1:
        length = arrays[0].shape[axis]
        halves = [
            _make_tensor(array.take(range(start, length, 2), axis), tensor.dtype)
            for start in (0, 1)
            for array, tensor in zip(arrays, tensors, strict=True)
        ]
        combined = self.combine_fn.rewrite()(*halves)
        arrays = [t.handle.data for t in (combined if isinstance(combined, tuple) else [combined])]
    if not self.keep_dims:
        arrays = [array.squeeze(axis) for array in arrays]
    elif self.axis is None:
        arrays = [array.reshape((1,) * rank) for array in arrays]
    return [_make_tensor(array, t.dtype) for array, t in zip(arrays, tensors, strict=True)]
