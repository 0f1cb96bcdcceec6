"""Finds, replaces and describes the tensors inside arguments, results and modules."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from kernelopt.engine.worker.compat import tree_map

MAX_NESTING = 8


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_shapes(tensors: Iterable[Tensor]) -> str:
    return ", ".join(f"{dtype_name(t.dtype)}{list(t.shape)}" for t in tensors)


def named_state(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def named_leaves(name: str, value: Any, kind: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each instance of `kind` inside `value` with its path, such as `input[0].mask`."""
    if isinstance(value, kind):
        yield name, value
    elif depth < MAX_NESTING:
        for suffix, item in _children(value):
            yield from named_leaves(name + suffix, item, kind, depth + 1)


def named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    return named_leaves(name, value, Tensor)


def named_outputs(result: Any) -> dict[str, Tensor]:
    """Return the tensors and numbers in a call's result, all as detached tensors."""
    leaves = named_leaves("output", result, (Tensor, int, float))
    return {name: torch.as_tensor(value).detach() for name, value in leaves}


def map_leaves(value: Any, kind: type, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Change all that `named_leaves` finds. Pytree alone stops at dataclasses and other objects."""

    def leaf(item: Any) -> Any:
        if isinstance(item, kind):
            return change(item)
        if isinstance(item, Tensor) or not any(named_leaves("", item, kind, depth)):
            return item
        item = copy.copy(item)
        for suffix, child in _children(item):
            assign = operator.setitem if isinstance(item, Mapping) else object.__setattr__
            assign(item, suffix[1:], map_leaves(child, kind, change, depth + 1))
        return item

    return tree_map(leaf, value)


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f".{key}", item) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value):
        return [(f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)]
    if callable(value) or isinstance(value, Tensor):
        return []
    return _children(getattr(value, "__dict__", {}))
