"""Encodes a launch's tuple and function arguments as JSON, for the compiler to rebuild."""

import collections
import importlib
import inspect
import operator
import sys
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl

from kernelopt.engine.worker.system.sources import import_file
from kernelopt.engine.worker.system.tensors import dtype_name


def is_function(value: object) -> bool:
    return inspect.isfunction(getattr(value, "fn", value))


def is_composite(value: object) -> bool:
    return isinstance(value, tuple) or is_function(value)


def encode(value: Any, *, is_constant: bool) -> Any:
    """Keep only what Triton specializes on. Outside a constant, one float is like any other."""
    if isinstance(value, tl.constexpr):
        return {"constexpr": encode(value.value, is_constant=True)}
    if isinstance(value, tuple):
        items = [encode(item, is_constant=is_constant) for item in value]
        return {"items": items, "fields": list(getattr(value, "_fields", ()))}
    if isinstance(value, torch.Tensor):
        return {"tensor": dtype_name(value.dtype), "is_aligned": value.data_ptr() % 16 == 0}
    if isinstance(value, tl.dtype):
        return {"dtype": value.name}
    if is_function(value):
        plain = getattr(value, "fn", value)
        place = {"module": plain.__module__, "file": plain.__globals__.get("__file__")}
        return {"function": plain.__qualname__, **place, "is_jit": plain is not value}
    if isinstance(value, float):
        return float(value) if is_constant else 0.5
    return value if isinstance(value, (int, str, type(None))) else repr(value)


def decode(data: Any) -> Any:
    match data:
        case {"constexpr": value}:
            return tl.constexpr(decode(value))
        case {"items": items, "fields": []}:
            return tuple(map(decode, items))
        case {"items": items, "fields": fields}:
            return collections.namedtuple("Fields", fields)(*map(decode, items))
        case {"tensor": dtype, "is_aligned": is_aligned}:
            return make_pointer(dtype, is_aligned=is_aligned)
        case {"dtype": name}:
            return tl.dtype(name)
        case {"function": name, "module": module, "file": file, "is_jit": is_jit}:
            if "<" in name:
                raise TypeError(
                    f"{name} is an argument, so it must be at the top level of its file"
                )
            found = operator.attrgetter(name)(_find_module(module, file))
            # `jit` may have been applied by assignment, under another name.
            return triton.jit(found) if is_jit and inspect.isfunction(found) else found
    return data


def make_pointer(dtype: str, *, is_aligned: bool) -> torch.Tensor:
    """Return a tensor that compiles as any other of that type and alignment does."""
    tensor = torch.empty(2, dtype=getattr(torch, dtype), device="cpu")
    return tensor if is_aligned else tensor[1:]


def _find_module(name: str, file: str) -> object:
    """Find a module by its file, since a user's script may go by another name in this process."""
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == file:
            return module
    return importlib.import_module(name) if "site-packages" in file else import_file(Path(file))
