"""Runs one match alone: as the user wrote it, in one of its forms, and in float64."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from kernelopt.engine.core.matches import Launch
from kernelopt.engine.core.measurements import Screening
from kernelopt.engine.worker.errors import ViolationError
from kernelopt.engine.worker.graph import attention, kernels
from kernelopt.engine.worker.graph.preparation import prepare_once
from kernelopt.engine.worker.graph.tap import Recorded
from kernelopt.engine.worker.measure import compare, oracle, rng
from kernelopt.engine.worker.measure.examine import GRADIENTS, Arm, Outputs
from kernelopt.engine.worker.measure.inputs import draw, gradients, special_values
from kernelopt.engine.worker.measure.inputs.storage import Input
from kernelopt.engine.worker.measure.timing import HOST_HEAD_START_CYCLES
from kernelopt.engine.worker.model.pair import run_first_that_fits
from kernelopt.engine.worker.system import device
from kernelopt.engine.worker.system.tensors import dtype_name
from kernelopt.runtime.graph.attention.fused import find_attention
from kernelopt.runtime.graph.match import Form
from kernelopt.runtime.graph.nodes import value_of

TIMED_RUNS = 7

Function = Callable[..., Any]


class MatchReplay:
    """A replay is a subject for gate 2. Its baseline and its candidate take the same tensors."""

    def __init__(
        self,
        recorded: Recorded,
        compile_graph: Callable[[fx.GraphModule], Function],
        *,
        has_dropout: bool = True,
    ) -> None:
        self._recorded, self._match = recorded, recorded.match
        self._attention = find_attention(recorded.match)
        self._compile, self._has_dropout = compile_graph, has_dropout
        tensors = {node: it for node, it in recorded.values.items() if isinstance(it, Tensor)}
        self._inputs = {
            node: Input(node.name, it.detach(), "input" if node in self._match.inputs else "fixed")
            for node, it in tensors.items()
        }
        self.inputs: Sequence[Input] = [*self._inputs.values()]
        self._values = {node: it.shaped() for node, it in self._inputs.items()}
        self.reduction_length = max(size for tensor in tensors.values() for size in tensor.shape)
        self._has_gradient = any(value_of(node).requires_grad for node in self._match.outputs)
        self._arms: dict[str | None, Function] = {}  # by form; None is the baseline
        self.form: str | None = None
        self._distribution, self._seed = draw.RECORDED, 0
        self._baseline: Outputs = {}

    def build_graph(self, form: str | None) -> fx.GraphModule:
        """Return the baseline or a form, as a function of all the tensors that the match reads."""
        match, graph = self._match, fx.Graph()
        known = self._recorded.values | {
            node: graph.placeholder(f"input_{at}") for at, node in enumerate(self._inputs)
        }
        if form:
            traced = match.trace(self._find_form(form), lays_out=match.is_stored)
            given = dict(zip(traced.nodes, (known[node] for node in match.inputs), strict=False))
            graph.output(graph.graph_copy(traced, given))
        else:
            for node in (node for node in match.output.graph.nodes if node in match.nodes):
                args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
                known[node] = graph.create_node(node.op, node.target, args, dict(kwargs))
            graph.output(tuple(known[node] for node in match.outputs))
        if not self._has_dropout:
            attention.remove_dropout(graph)
        return fx.GraphModule(torch.nn.Module(), graph)

    def _find_form(self, name: str) -> Form:
        return next(form for form in self._match.forms if form.name == name)

    def list_launches(self, form: str) -> tuple[Launch, ...]:
        """Return the launches of the form's own kernels, with those of its backward pass."""
        return kernels.list_launches(functools.partial(self._call, self.build_graph(form)))

    def learn_special_values(self) -> None:
        """Find the labels and tokens that the match treats apart, such as its `ignore_index`."""

        def call() -> None:
            with self._as_recorded(), torch.no_grad():
                self.build_graph(None)(*self._values.values())

        if any(it.is_integer for it in self.inputs) and not self._attention:
            special_values.learn_from_call(self.inputs, call)

    def draw(self, distribution: draw.Distribution, seed: int) -> None:
        self._distribution, self._seed = distribution, seed
        draw.draw(self.inputs, distribution, seed)
        if distribution is attention.LEFT_PADDED and self._attention:
            attention.pad_left(self._attention, self._values)
        elif distribution in attention.BANDED and self._attention:
            mask, turn = self._attention.masks[-1], attention.BANDED.index(distribution)
            attention.show_band(mask, self._values[mask.tensor], turn)
        elif distribution is attention.FULLY_MASKED and self._attention:
            attention.mask_fully(self._attention, self._values)

    def run(self, arm: Arm) -> Outputs:
        with kernels.fence_allocations():
            outputs = self._call(self._get_arm(None if arm == "baseline" else self.form))
        # Within a graph, the compiler chooses the strides. Gate 3 checks those of the model.
        outputs = {name: tensor.contiguous() for name, tensor in outputs.items()}
        if arm == "baseline":
            self._baseline = outputs
        elif self._distribution is attention.FULLY_MASKED:
            return attention.check_masked_rows(self._baseline, outputs)
        elif self._attention:
            return attention.excuse_masked(self._attention, self._values, self._baseline, outputs)
        return outputs

    def reference(self, mutated: Sequence[Input]) -> Outputs:
        return run_first_that_fits([self._call_in_float64])

    def rounding_errors(self, mutated: Sequence[Input]) -> Outputs:
        def subtract() -> Outputs:
            tape = rng.RandomTape()
            with tape.record():
                eager = self._call(self.build_graph(None))
            with tape.replay():
                return {name: eager[name] - it for name, it in self._call_in_float64().items()}

        return run_first_that_fits([subtract])

    def screen(self) -> Screening:
        """Compare the form with the baseline on the recorded inputs, and time it."""
        self.draw(draw.RECORDED, 0)
        samples = []
        for arm in ("baseline", "candidate"):
            torch.manual_seed(0)
            try:
                outputs = self.run(arm)
            except ViolationError as raised:
                return Screening({}, raised.violation, None)
            samples.append({name: compare.sample(tensor) for name, tensor in outputs.items()})
        differences: dict[str, float] = {}
        for name, expected in samples[0].items():
            dtype, found = dtype_name(outputs[name].dtype), samples[1][name]
            distance = compare.relative_error(found, expected)
            differences[dtype] = max(differences.get(dtype, 0.0), distance)
        return Screening(differences, None, self._time_one_place() if device.has_gpu() else None)

    def _time_one_place(self) -> float:
        """Count only one place's part of what a form prepares for several."""
        whole_ms = self.time(self._get_arm(self.form))
        share = len(self._recorded.preparations) / len(self._recorded.places)
        if not self.form or share == 1:
            return whole_ms
        shared = [node in self._match.shared for node in self._inputs]
        if not (rest := prepare_once(self.build_graph(self.form), shared, self._compile)):
            return whole_ms
        rest_ms = min(whole_ms, self.time(rest))
        return rest_ms + share * (whole_ms - rest_ms)

    def time(self, function: Function) -> float:
        """Return the GPU's time for the call, and in training for its backward pass too."""
        call = functools.partial(self._call, function, upstream=gradients.cached)
        call()
        times = (device.cold_gpu_ms(call, HOST_HEAD_START_CYCLES) for _ in range(TIMED_RUNS))
        return min(times)

    def _get_arm(self, form: str | None) -> Function:
        if form not in self._arms:
            self._arms[form] = self._compile(self.build_graph(form))
        return self._arms[form]

    def _call_in_float64(self) -> Outputs:
        with oracle.use_float64():
            return self._call(self.build_graph(None), wide=True)

    def _call(
        self, function: Function, *, wide: bool = False, upstream: gradients.Source | None = None
    ) -> Outputs:
        tensors = {}
        for node, it in self._inputs.items():
            tensor = it.shaped()
            tensor = (tensor.double() if wide and it.is_drawn else tensor).detach()
            tensors[it.name] = tensor.requires_grad_(self._recorded.values[node].requires_grad)
        with self._as_recorded():
            results = function(*tensors.values())
        outputs = {f"output{at or ''}": it.detach() for at, it in enumerate(results)}
        if not self._has_gradient:
            return outputs
        roots = [it for it in results if it.requires_grad]
        leaves = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        upstream = upstream or gradients.UpstreamGradients(self._seed, self._distribution.upstream)
        # In torch 2.11, cuDNN's attention assumes the strides of the first gradient that its thread
        # saw. Compiled arms agree on those, so they keep off the thread of the model and of eager.
        with torch.autograd.set_multithreading_enabled(isinstance(function, fx.GraphModule)):
            found = torch.autograd.grad(roots, [*leaves.values()], upstream(roots))
        named = {GRADIENTS + name: it for name, it in zip(leaves, found, strict=True)}
        return outputs | named

    @contextlib.contextmanager
    def _as_recorded(self) -> Iterator[None]:
        dtype = self._recorded.autocast
        autocast = torch.autocast(device.current().type, dtype, enabled=dtype is not None)
        with torch.set_grad_enabled(self._has_gradient), autocast:
            yield
