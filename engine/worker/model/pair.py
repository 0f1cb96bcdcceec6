"""Pairs a whole model with a candidate for it, on one set of inputs and weights."""

import contextlib
import copy
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from triton.errors import TritonError

from kernelopt.engine.worker import compat
from kernelopt.engine.worker.errors import NoFloat64Form, OutOfDomain, ViolationError, describe
from kernelopt.engine.worker.measure import oracle, rng
from kernelopt.engine.worker.measure.examine import GRADIENTS, Arm, Outputs
from kernelopt.engine.worker.measure.inputs import draw, gradients, special_values
from kernelopt.engine.worker.measure.inputs.storage import Input, Role, infer_role
from kernelopt.engine.worker.model.cases import Case
from kernelopt.engine.worker.model.routing import WHOLE_BATCH, Part, Routing
from kernelopt.engine.worker.model.workload import Workload
from kernelopt.engine.worker.system import device
from kernelopt.engine.worker.system.gpu_lock import GpuLock
from kernelopt.engine.worker.system.tensors import named_leaves, named_outputs

log = logging.getLogger(__name__)

CHUNK_COUNTS = (4, 16, 64)


class ModelPair:
    """This moves a workload's inputs and weights into fenced memory. Compile only after that."""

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
        self.reduction_length = max((size for t in self.changing for size in t.shape), default=1)
        # A CUDA graph overwrites its outputs when it is replayed.
        self._copies_outputs = bool(workload.options.get("triton.cudagraphs"))
        self._distribution, self._seed = draw.RECORDED, 0
        self._baseline_writes_upstream = self._runs_eagerly = False
        self._accepted: tuple[draw.Distribution, int] | None = None

    def _fence(self, name: str, tensor: Tensor, role: Role) -> Tensor:
        if tensor.device != device.current():  # a command may keep a small tensor on the host
            return tensor
        key = tensor.untyped_storage().data_ptr()
        if key not in self._by_storage:
            self._by_storage[key] = Input(name, tensor.detach(), role)
        values = self._by_storage[key].fenced.flat(tensor.dtype)
        moved = values.set_(values.untyped_storage(), *_layout(tensor))
        if self.workload.target.commands:
            vars(moved).update(vars(tensor))  # such as the marks of `mark_static_address`
        return moved.requires_grad_(tensor.requires_grad)

    def _fence_case(self, case: Case) -> Case:
        names = {id(tensor): name for name, tensor in reversed(case.tensors().items())}
        # A block mask's tables have to agree with each other, and with its function.
        masks = [mask for _, mask in named_leaves("", (case.args, case.kwargs), BlockMask)]
        tables = {table for _, table in named_leaves("", masks, Tensor)}
        has_whole_numbers = any(named_leaves("", (case.args, case.kwargs), int))

        @functools.cache
        def fence(tensor: Tensor) -> Tensor:
            role = "fixed" if tensor in tables else infer_role(tensor)
            if role == "offsets" and has_whole_numbers:
                role = "bounded offsets"
            return self._fence(names[id(tensor)], tensor, role)

        fenced = case.map(fence)
        self.changing += fenced.tensors().values()
        return fenced

    def learn_special_values(self) -> None:
        self._runs_eagerly = special_values.learn_from_call(self.inputs, self._forward_eagerly)
        self._accepted = None

    def _forward_eagerly(self) -> None:
        with _scratch_attributes(self.workload.module):
            self.workload.forward(self.workload.eager, self.case)

    def draw(self, distribution: draw.Distribution, seed: int) -> None:
        """Draw the inputs. Raise `OutOfDomain` if the model refuses them, as an empty sequence."""
        self._distribution, self._seed = distribution, seed
        draw.draw(self.inputs, distribution, seed)
        is_new = self._accepted != (distribution, seed)
        if distribution.has_special_values and self._runs_eagerly and is_new:
            if not special_values.is_accepted(self._forward_eagerly):
                raise OutOfDomain
            self._accepted = (distribution, seed)
            draw.draw(self.inputs, distribution, seed)  # the call may have changed them
        self.mark_changed()

    def mark_changed(self) -> None:
        """Bump tensor versions as an optimizer's step would, for code that caches by them."""
        torch.autograd.graph.increment_version(self.changing)
        self.workload.state.prepare(self.case)

    def call(self, arm: str, upstream: gradients.Source = gradients.cached) -> Any:
        return self.workload.call(self.arms[arm], self.case, upstream=upstream)

    def _upstream(self) -> gradients.UpstreamGradients:
        return gradients.UpstreamGradients(self._seed, self._distribution.upstream)

    def run(self, arm: Arm) -> Outputs:
        upstream = self._upstream()
        with self._pin_routing(WHOLE_BATCH) as scores:
            outputs = named_outputs(self.call(arm, upstream)) | scores
        if arm == "baseline":
            self._baseline_writes_upstream = upstream.were_written
        elif upstream.were_written and not self._baseline_writes_upstream:
            raise ViolationError(
                "mutation", "it changes an upstream gradient, which others may share"
            )
        if {*self._distribution.upstream} != {"dense"}:  # a gradient may inherit such strides
            found = {name: t for name, t in outputs.items() if name.startswith(GRADIENTS)}
            outputs |= {n: t.clone(memory_format=torch.contiguous_format) for n, t in found.items()}
        return {n: t.clone() for n, t in outputs.items()} if self._copies_outputs else outputs

    def reference(self, mutated: Sequence[Input]) -> Outputs:
        attempts = [functools.partial(self._run_on_copies, mutated, wide=True)]
        if not mutated and not self.workload.target.train:
            attempts += [functools.partial(self._chunked_reference, n) for n in CHUNK_COUNTS]
        return run_first_that_fits(attempts)

    def forward_reference(self, mutated: Sequence[Input]) -> Outputs:
        with mock.patch.object(self, "_upstream", lambda: None):
            return self.reference(mutated)

    def _run_on_copies(self, mutated: Sequence[Input], *, wide: bool) -> Outputs:
        """Run the eager model on copies of the inputs, which share memory as the inputs do."""
        convert = _double if wide else lambda tensor: tensor.detach().clone()
        copies = {it.values.data_ptr(): convert(it.values) for it in self.inputs}

        @functools.cache
        def view(tensor: Tensor) -> Tensor:
            values = copies.get(tensor.untyped_storage().data_ptr())
            if values is None or values.is_floating_point() != tensor.is_floating_point():
                return convert(tensor)
            offset, shape, stride = _layout(tensor)
            return values.as_strided(shape, stride, offset).requires_grad_(tensor.requires_grad)

        outputs = self._run_eager(view, self.case.map(view), WHOLE_BATCH, wide=wide)
        return outputs | {it.name: it.shaped(copies[it.values.data_ptr()]) for it in mutated}

    def _chunked_reference(self, count: int) -> Outputs:
        """Run the batch in chunks, into host memory. A model that mixes its batch then fails."""
        chunks = _chunks(self.case, count)
        runs = (self._run_eager(_double, chunk, part, wide=True) for chunk, part in chunks)
        parts = [{name: t.cpu() for name, t in outputs.items()} for outputs in runs]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _run_eager(
        self, convert: Callable[[Tensor], Tensor], case: Case, part: Part, *, wide: bool
    ) -> Outputs:
        workload, module = self.workload, self.workload.module

        def call(weights: dict[str, Tensor] | None) -> Any:
            with oracle.use_float64() if wide else contextlib.nullcontext():
                return workload.call(module, case, weights, self._upstream())

        with (
            torch.compiler.set_stance("force_eager"),
            _scratch_attributes(module),
            self._pin_routing(part) as scores,
        ):
            return named_outputs(workload.call_with(convert, call)) | scores

    def _pin_routing(self, part: Part) -> contextlib.AbstractContextManager[Outputs]:
        return contextlib.nullcontext({})


class PatchedPair(ModelPair):
    """In this pair both arms are Inductor's, so they can share random draws and top-k choices."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        dtypes = [it.values.dtype for it in self.inputs if it.is_drawn]
        dtypes.append(getattr(torch, workload.target.autocast or "float32"))
        self._routing = Routing(min(dtypes, key=lambda dtype: dtype.itemsize))
        self._routed: tuple[draw.Distribution, int, int] | None = None

    def draw(self, distribution: draw.Distribution, seed: int) -> None:
        super().draw(distribution, seed)
        if self._routed != (drawn := (distribution, seed, id(self.case))):
            self._routing.forget()
            self._routed = drawn

    def _pin_routing(self, part: Part) -> contextlib.AbstractContextManager[Outputs]:
        # A CUDA graph is replayed without Python, so its choices can be neither read nor set.
        return super()._pin_routing(part) if self._copies_outputs else self._routing.pin(part)

    def rounding_errors(self, mutated: Sequence[Input]) -> Outputs:
        def subtract() -> Outputs:
            tape = rng.RandomTape()
            with tape.record():
                eager = self._run_on_copies(mutated, wide=False)
            with tape.replay():
                exact = self._run_on_copies(mutated, wide=True)
            return {
                name: eager[name] - tensor
                for name, tensor in exact.items()
                if tensor.dtype.is_signed and name in eager and eager[name].shape == tensor.shape
            }

        return run_first_that_fits([subtract])


@contextlib.contextmanager
def _scratch_attributes(module: nn.Module) -> Iterator[None]:
    """Give the modules copies of their dictionaries for a while.

    A dictionary that has changed, even back again, slows for good the Dynamo guards of every arm
    that was compiled before.
    """
    originals = [(each, vars(each)) for each in module.modules()]
    try:
        for each, attributes in originals:
            held = attributes.keys() & compat.WEIGHT_DICTS  # a traced module has neither
            weights = {name: copy.copy(attributes[name]) for name in held}
            object.__setattr__(each, "__dict__", attributes | weights)
        yield
    finally:
        for each, attributes in originals:
            object.__setattr__(each, "__dict__", attributes)


def run_first_that_fits(attempts: Sequence[Callable[[], Outputs]]) -> Outputs:
    for attempt in attempts:
        try:
            return attempt()
        except torch.OutOfMemoryError:
            log.debug("the float64 reference ran out of memory")
        except (RuntimeError, TypeError, ValueError, AssertionError, TritonError) as error:
            if not device.is_usable():
                raise
            raise NoFloat64Form(describe(error)) from error
    if GpuLock.installed:  # the other runs' memory is no reason to hold this one to equal bits
        raise torch.OutOfMemoryError("the float64 reference does not fit beside the other runs")
    raise NoFloat64Form("it does not fit in the GPU's memory")


def _layout(tensor: Tensor) -> tuple[int, torch.Size, tuple[int, ...]]:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def buffer_role(name: str) -> Role:
    """Return a buffer's role. Most are masks and tables, which a kernel may take as constant."""
    roles: dict[str, Role] = {"running_mean": "weight", "running_var": "variance"}
    return roles.get(name.rpartition(".")[2], "fixed")


def _double(tensor: Tensor) -> Tensor:
    dtype = torch.float64 if tensor.is_floating_point() else oracle.wide_type(tensor.dtype)
    return tensor.detach().to(dtype, copy=True)


def _chunks(case: Case, count: int) -> Iterator[tuple[Case, Part]]:
    batch = len(max(case.tensors().values(), key=Tensor.numel))
    step = -(batch // -count)
    for start in range(0, batch, step):
        rows = slice(start, min(start + step, batch))
        chunk = case.map(lambda t, rows=rows: _double(t[rows] if t.shape[:1] == (batch,) else t))  # type: ignore[misc]
        yield chunk, (Fraction(rows.start, batch), Fraction(rows.stop, batch))
