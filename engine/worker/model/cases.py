"""The arguments of one call, and the tensors that lie inside them or inside its result."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kernelopt.engine.worker.system.tensors import (
    describe_shapes,
    map_leaves,
    named_leaves,
    named_tensors,
)


@dataclass(frozen=True)
class Case:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_stateful: bool = False  # a call changes its objects, as it does a KV cache that grows

    def tensors(self) -> dict[str, Tensor]:
        return dict(named_tensors("input", self.args)) | dict(named_tensors("input", self.kwargs))

    def map(self, change: Callable[[Any], Any], kind: type = Tensor) -> "Case":
        args, kwargs = map_leaves((self.args, self.kwargs), kind, change)
        return Case(args, kwargs, self.is_stateful)

    def copied(self) -> "Case":
        """Other objects that hold the same tensors."""
        shared = {id(tensor): tensor for tensor in self.tensors().values()}
        return Case(*copy.deepcopy((self.args, self.kwargs), shared))

    def contents(self) -> dict[str, int]:
        """Which tensors and whole numbers its objects hold."""
        leaves = named_leaves("", (*self.args, *self.kwargs.values()), (Tensor, int))
        return {name: id(leaf) if isinstance(leaf, Tensor) else leaf for name, leaf in leaves}

    def __str__(self) -> str:
        return describe_shapes(self.tensors().values()) or "no tensors"
