"""Holds the arguments of a model's calls, and rewinds what each call changes."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.system import memory
from kernelopt.engine.worker.system.tensors import describe_shapes, map_leaves, named_leaves

MAX_COUNTER_ELEMENTS = 1 << 16  # a counter holds a position for each sequence, say


@dataclass(frozen=True)
class Case:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_stateful: bool = False  # a call changes its objects, as it does a KV cache that grows

    def tensors(self) -> dict[str, Tensor]:
        parts = (self.args, self.kwargs)
        return dict(pair for part in parts for pair in named_leaves("input", part, Tensor))

    def map(self, change: Callable[[Any], Any], kind: type = Tensor) -> "Case":
        args, kwargs = map_leaves((self.args, self.kwargs), kind, change)
        return Case(args, kwargs, self.is_stateful)

    def copy_objects(self) -> "Case":
        """Return a case of new objects that hold the same tensors and modules."""
        leaves = named_leaves("", (*self.args, self.kwargs), (Tensor, nn.Module))
        return Case(*copy.deepcopy((self.args, self.kwargs), {id(it): it for _, it in leaves}))

    def snapshot(self) -> "Case":
        """Return a copy that no later call changes. It shares only modules and weights."""
        case = self
        with ignoring("copying the inputs", TypeError, RuntimeError):  # a lock, say
            case = self.copy_objects()
        copies = memory.clone_views(t for t in case.tensors().values() if memory.is_plain(t))
        return case.map(lambda tensor: copies.get(tensor, tensor))

    def contents(self) -> dict[str, int]:
        """Return which tensors and integers its objects hold, to see what a call changes."""
        leaves = named_leaves("", (*self.args, *self.kwargs.values()), (Tensor, int))
        return {name: id(leaf) if isinstance(leaf, Tensor) else leaf for name, leaf in leaves}

    def __str__(self) -> str:
        return describe_shapes(self.tensors().values()) or "no tensors"


class State:
    """This undoes what a call leaves behind, such as a longer KV cache, before the next call."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._counters: dict[Tensor, Tensor] = {}  # each with its first value
        self._prepared: tuple[Case, Case] | None = None

    def learn(self, case: Case, call: Callable[[Case], object]) -> Case:
        """Make the call, note what it changes, and return the case as it was before."""
        self._rewind()
        held = (*self._module.buffers(), *self._find_attributes(), *case.tensors().values())
        integers = {tensor: tensor.clone() for tensor in held if may_count(tensor)}
        contents, spare = case.contents(), None
        with ignoring("copying the inputs", TypeError, RuntimeError):  # a lock, say
            spare = case.copy_objects()
        call(case)
        self._counters |= {t: first for t, first in integers.items() if not torch.equal(t, first)}
        return replace(spare, is_stateful=True) if spare and case.contents() != contents else case

    def _find_attributes(self) -> list[Tensor]:
        """Find the tensors that modules hold in other ways, such as in a static cache."""
        modules = self._module.modules()
        values = [it for m in modules for name, it in vars(m).items() if not name.startswith("_")]
        return [tensor for _, tensor in named_leaves("", values, Tensor)]

    def prepare(self, case: Case) -> None:
        """Do ahead of a timed call what `fresh` would otherwise do within it."""
        self._rewind()
        self._prepared = case, case.copy_objects() if case.is_stateful else case

    def fresh(self, case: Case) -> Case:
        if not self._prepared or self._prepared[0] is not case:
            self.prepare(case)
        assert self._prepared
        (_, ready), self._prepared = self._prepared, None
        return ready

    def _rewind(self) -> None:
        if self._counters:
            compat.copy_each([*self._counters], [*self._counters.values()])

    def shapes(self) -> dict[str, torch.Size]:
        """Return the shapes of the tensors that the module keeps, other than its weights."""
        return {
            f"{prefix}.{name}".lstrip("."): value.shape
            for prefix, module in self._module.named_modules()
            for name, value in (vars(module) | compat.get_own_buffers(module)).items()
            if isinstance(value, Tensor)
        }


def may_count(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.numel() <= MAX_COUNTER_ELEMENTS
