"""A whole model with a candidate for it, sharing one set of inputs and weights."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelopt.engine.worker import device, inputs, oracle
from kernelopt.engine.worker.examine import Arm, Outputs
from kernelopt.engine.worker.inputs import Distribution, Input, Role
from kernelopt.engine.worker.workload import Case, Workload, named_leaves

CHUNK_COUNTS = (4, 16, 64)


class ModelBench:
    """Moves the workload's inputs and weights into fenced memory. Compile only after that."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.arms: dict[str, Callable[..., Any]] = {}
        self._by_storage: dict[int, Input] = {}
        self.changing: list[Tensor] = []  # every tensor that a draw changes
        module = workload.module
        for name, weight in module.named_parameters():
            weight.data = self._fence(name, weight, "weight")
        for name, buffer in module.named_buffers():
            buffer.data = self._fence(name, buffer, buffer_role(name))
        self.changing += [*module.parameters(), *module.buffers()]
        workload.cases = [self._fence_case(case) for case in workload.cases]
        self.inputs: Sequence[Input] = list(self._by_storage.values())
        self.case = workload.cases[0]
        # A model's sums are not known, but most run along some axis of an input or a weight.
        self.longest_sum = max((size for t in self.changing for size in t.shape), default=1)
        # A CUDA graph overwrites its outputs when it is replayed.
        self._copies_outputs = bool(workload.options.get("triton.cudagraphs"))

    def _fence(self, name: str, tensor: Tensor, role: Role) -> Tensor:
        key = tensor.untyped_storage().data_ptr()
        if key not in self._by_storage:
            self._by_storage[key] = Input(name, tensor.detach(), role)
        values = self._by_storage[key].fenced.flat(tensor.dtype)
        moved = values.set_(values.untyped_storage(), *_layout(tensor))
        return moved.requires_grad_(tensor.requires_grad)

    def _fence_case(self, case: Case) -> Case:
        names = {id(tensor): name for name, tensor in reversed(case.tensors().items())}
        fence = functools.cache(lambda tensor: self._fence(names[id(tensor)], tensor, "input"))
        fenced = case.map(fence)
        self.changing += fenced.tensors().values()
        return fenced

    def draw(self, distribution: Distribution, seed: int) -> None:
        inputs.draw(self.inputs, distribution, seed)
        self.mark_changed()

    def mark_changed(self) -> None:
        """As an optimiser's step would, for code that caches by a tensor's version."""
        torch.autograd.graph.increment_version(self.changing)

    def call(self, arm: str) -> Any:
        return self.workload.call(self.arms[arm], self.case)

    def run(self, arm: Arm) -> Outputs:
        outputs = _outputs(self.call(arm))
        return {n: t.clone() for n, t in outputs.items()} if self._copies_outputs else outputs

    def reference(self, mutated: Sequence[Input]) -> Outputs | None:
        attempts = [functools.partial(self._reference, mutated)]
        if not mutated and not self.workload.target.train:
            attempts += [functools.partial(self._chunked_reference, n) for n in CHUNK_COUNTS]
        for attempt in attempts:
            try:
                return attempt()
            except torch.OutOfMemoryError:
                continue
            except (RuntimeError, TypeError, ValueError):  # an operation has no float64 form
                if not device.is_usable():
                    raise
                break
        return None

    def _reference(self, mutated: Sequence[Input]) -> Outputs:
        wide = {it.values.data_ptr(): _double(it.values, copy=True) for it in self.inputs}

        @functools.cache
        def view(tensor: Tensor) -> Tensor:
            values = wide.get(tensor.untyped_storage().data_ptr())
            if values is None or values.is_floating_point() != tensor.is_floating_point():
                return _double(tensor)
            offset, shape, stride = _layout(tensor)
            return values.as_strided(shape, stride, offset).requires_grad_(tensor.requires_grad)

        outputs = self._eager(view, self.case.map(view))
        return outputs | {it.name: it.shaped(wide[it.values.data_ptr()]) for it in mutated}

    def _chunked_reference(self, count: int) -> Outputs:
        """By batch, into host memory. A model that mixes its batch then proves nothing."""
        parts = [
            {name: tensor.cpu() for name, tensor in self._eager(_double, chunk).items()}
            for chunk in _chunks(self.case, count)
        ]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _eager(self, widen: Callable[[Tensor], Tensor], case: Case) -> Outputs:
        module = self.workload.module
        weights = {name: widen(weight) for name, weight in module.named_parameters()}
        state = weights | {name: widen(buffer) for name, buffer in module.named_buffers()}

        def model(*args: Any, **kwargs: Any) -> Any:
            with oracle.in_float64():
                return torch.func.functional_call(module, state, args, kwargs)

        return _outputs(self.workload.call(model, case, weights))


def _outputs(result: Any) -> Outputs:
    leaves = named_leaves("output", result, (Tensor, int, float))
    return {name: torch.as_tensor(value).detach() for name, value in leaves}


def _layout(tensor: Tensor) -> tuple[int, torch.Size, tuple[int, ...]]:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def buffer_role(name: str) -> Role:
    """Other buffers are masks and tables, which a kernel may take to be constant."""
    roles: dict[str, Role] = {"running_mean": "weight", "running_var": "variance"}
    return roles.get(name.rpartition(".")[2], "fixed")


def _double(tensor: Tensor, *, copy: bool = False) -> Tensor:
    dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype, copy=copy)


def _chunks(case: Case, count: int) -> Iterator[Case]:
    batch = len(max(case.tensors().values(), key=Tensor.numel))
    step = -(batch // -count)
    for start in range(0, batch, step):
        rows = slice(start, start + step)
        yield case.map(lambda t, rows=rows: _double(t[rows] if t.shape[:1] == (batch,) else t))  # type: ignore[misc]
