"""The arguments of one call, and the tensors that lie inside them or inside its result."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

DEEPEST_NESTING = 8


@dataclass(frozen=True)
class Case:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_used_up: bool = False  # a call changes its objects, as it does a KV cache that grows

    def tensors(self) -> dict[str, Tensor]:
        return dict(named_tensors("input", self.args)) | dict(named_tensors("input", self.kwargs))

    def map(self, change: Callable[[Any], Any], kind: type = Tensor) -> "Case":
        args, kwargs = _mapped((self.args, self.kwargs), kind, change)
        return Case(args, kwargs, self.is_used_up)

    def copied(self) -> "Case":
        """Other objects that hold the same tensors."""
        shared = {id(tensor): tensor for tensor in self.tensors().values()}
        return Case(*copy.deepcopy((self.args, self.kwargs), shared))

    def contents(self) -> dict[str, int]:
        """Which tensors and whole numbers its objects hold."""
        leaves = named_leaves("", (*self.args, *self.kwargs.values()), (Tensor, int))
        return {name: id(leaf) if isinstance(leaf, Tensor) else leaf for name, leaf in leaves}

    def __str__(self) -> str:
        shapes = [f"{dtype_name(t.dtype)}{list(t.shape)}" for t in self.tensors().values()]
        return ", ".join(shapes) or "no tensors"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_leaves(name: str, value: Any, kind: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, kind):
        yield name, value
    elif depth < DEEPEST_NESTING:
        for suffix, item in _children(value):
            yield from named_leaves(name + suffix, item, kind, depth + 1)


def named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    return named_leaves(name, value, Tensor)


def _mapped(value: Any, kind: type, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Reaches all that `named_leaves` does: pytree stops at dataclasses and other objects."""

    def leaf(item: Any) -> Any:
        if isinstance(item, kind):
            return change(item)
        if isinstance(item, Tensor) or not any(named_leaves("", item, kind, depth)):
            return item
        item = copy.copy(item)
        for suffix, child in _children(item):
            assign = operator.setitem if isinstance(item, Mapping) else object.__setattr__
            assign(item, suffix[1:], _mapped(child, kind, change, depth + 1))
        return item

    return tree_map(leaf, value)


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f".{key}", item) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value):
        return [(f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)]
    return (
        []
        if callable(value) or isinstance(value, Tensor)
        else _children(getattr(value, "__dict__", {}))
    )
