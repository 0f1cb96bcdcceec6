"""What a call leaves behind, such as a longer KV cache. Each call has to start from the same."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from kernelopt.engine.worker.model.cases import Case

MAX_COUNTER_ELEMENTS = 1 << 16  # in elements: a position for each sequence, say


class State:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._counters: dict[Tensor, Tensor] = {}  # each with its first value
        self._prepared: tuple[Case, Case] | None = None

    def learn(self, case: Case, call: Callable[[Case], object]) -> Case:
        """Makes the call, and gives a case that is as this one was before it."""
        self._rewind()
        held = (*self._module.buffers(), *case.tensors().values())
        integers = {tensor: tensor.clone() for tensor in held if _may_count(tensor)}
        contents, spare = case.contents(), _copy_of(case)
        call(case)
        self._counters |= {t: first for t, first in integers.items() if not torch.equal(t, first)}
        return replace(spare, is_stateful=True) if spare and case.contents() != contents else case

    def prepare(self, case: Case) -> None:
        """Does ahead of a timed call what `fresh` would do within it."""
        self._rewind()
        self._prepared = case, case.copied() if case.is_stateful else case

    def fresh(self, case: Case) -> Case:
        if not self._prepared or self._prepared[0] is not case:
            self.prepare(case)
        assert self._prepared
        (_, ready), self._prepared = self._prepared, None
        return ready

    def _rewind(self) -> None:
        if self._counters:
            torch._foreach_copy_([*self._counters], [*self._counters.values()])

    def shapes(self) -> dict[str, torch.Size]:
        """Of the tensors that the module keeps, other than its weights."""
        return {
            f"{prefix}.{name}".lstrip("."): value.shape
            for prefix, module in self._module.named_modules()
            for name, value in (vars(module) | module._buffers).items()
            if isinstance(value, Tensor)
        }


def _may_count(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.numel() <= MAX_COUNTER_ELEMENTS


def _copy_of(case: Case) -> Case | None:
    try:
        return case.copied()
    except (TypeError, RuntimeError):  # it holds a lock or a generator, say
        return None
