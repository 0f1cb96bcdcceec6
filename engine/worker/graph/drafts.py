"""Runs a form with an agent's kernel standing in for one of the rule's own."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx

from kernelopt.engine.core import codec
from kernelopt.engine.core.matches import DraftedForm
from kernelopt.engine.worker.compat import tree_leaves
from kernelopt.engine.worker.errors import ViolationError
from kernelopt.engine.worker.graph.replay import Function, MatchReplay
from kernelopt.engine.worker.graph.tap import Recorded
from kernelopt.engine.worker.measure.examine import Arm, Outputs
from kernelopt.engine.worker.system import memory
from kernelopt.engine.worker.system.sources import write_kernel_file
from kernelopt.runtime import graph
from kernelopt.runtime.graph import operators
from kernelopt.runtime.graph.stand_ins import StandIn


class DraftReplay(MatchReplay):
    """Its inputs have the strides that they have in the model, since a draft may rely on those."""

    def __init__(
        self,
        recorded: Recorded,
        compile_graph: Callable[[fx.GraphModule], Function],
        *,
        has_dropout: bool = True,
    ) -> None:
        laid_out = {it: _lay_out(recorded.values[it], to) for it, to in recorded.strides.items()}
        recorded = replace(recorded, values=recorded.values | laid_out)
        super().__init__(recorded, compile_graph, has_dropout=has_dropout)
        self._taken: list[bool] = []  # for each launch of the rule's kernel

    def standing_in(
        self, draft: DraftedForm, folder: Path
    ) -> contextlib.AbstractContextManager[object]:
        module = importlib.import_module(f"{graph.__name__}.{draft.stand_in.module}")
        file = write_kernel_file(folder, draft.source)
        stand_in = StandIn(module, codec.encode(draft.stand_in), file)
        stand_in.count = self._taken.append
        return mock.patch.object(module, draft.stand_in.replaces, stand_in)

    def run(self, arm: Arm) -> Outputs:
        self._taken.clear()
        with _keeping_arguments():
            outputs = super().run(arm)
        if arm == "candidate" and not any(self._taken):
            raise ViolationError("launch", "the rule's kernel ran in its place")
        return outputs


def _lay_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True))
    copy = tensor.new_zeros(span).as_strided(tensor.shape, strides)
    distinct = tuple(slice(None if step else 1) for step in strides)
    copy[distinct] = tensor.detach()[distinct]
    return copy.requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def _keeping_arguments() -> Iterator[None]:
    """Refuse a write to an operator's argument, which other layers or a backward pass may read."""
    changed = []

    def run(function: Function, *args: Any, **kwargs: Any) -> Any:
        tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor)]
        before = [*map(memory.checksum, tensors)]
        result = function(*args, **kwargs)
        if not all(map(torch.equal, before, map(memory.checksum, tensors))):
            changed.append(function.__name__)
        return result

    with mock.patch.object(operators, "run", run):
        yield
    if changed:
        raise ViolationError("mutation", f"it writes to an input of {changed[0]}")
