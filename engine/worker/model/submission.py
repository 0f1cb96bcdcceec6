"""Runs a submission, which is a candidate with host code of its own, and watches what it does."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from triton.runtime.errors import OutOfResources

from kernelopt.engine.core.measurements import CaseEvidence, Violation
from kernelopt.engine.core.protocol import ExecutionTrace
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.errors import OutOfDomain, UserCodeError, ViolationError, blame_user
from kernelopt.engine.worker.measure.examine import Arm, Outputs, examine
from kernelopt.engine.worker.measure.inputs import draw, gradients
from kernelopt.engine.worker.measure.watch import LaunchWatch, OperationWatch, PoisonAllocations
from kernelopt.engine.worker.model.pair import ModelPair, buffer_role
from kernelopt.engine.worker.model.workload import Workload, build_on_device, get_attribute
from kernelopt.engine.worker.system import device, memory, sources, tensors

log = logging.getLogger(__name__)

MAX_CONFIGS = 32


def build_candidate(path: Path, reference: Workload) -> nn.Module:
    with blame_user(path.parent):
        model = get_attribute(sources.import_file(path), "ModelNew")
        module: nn.Module = build_on_device(lambda: model(*reference.file.get_init_inputs()))
        reference.initialize_lazy(module.to(device.current()).train(reference.target.train))
        return module


class SubmissionPair(ModelPair):
    def __init__(self, workload: Workload) -> None:
        state = tensors.named_state(workload.module)
        self._initial = {name: tensor.detach().clone() for name, tensor in state.items()}
        super().__init__(workload)
        self._recorded_case = self.case
        self._candidate_weights: dict[str, Tensor] = {}
        self._launches: LaunchWatch | None = None
        self._tuners: list[Any] = []
        self._root = workload.root
        self._changed_options: list[str] = []

    def load_candidate(self, path: Path) -> ExecutionTrace:
        self._root, self._settings = path.parent, _read_settings(self.workload.module)
        self._options = _inductor_options()
        module = build_candidate(path, self.workload)
        self._share_state(module)
        self.arms["candidate"] = module
        return self._trace_candidate()

    def _share_state(self, module: nn.Module) -> None:
        """Pair the weights by name, then by equal initial values, then by shape and order."""
        theirs, ours = tensors.named_state(module), tensors.named_state(self.workload.module)
        tests = (
            lambda a, b: a == b,
            lambda a, b: torch.equal(theirs[a], self._initial[b]),
            lambda a, b: isinstance(theirs[a], nn.Parameter) == isinstance(ours[b], nn.Parameter),
        )
        for test in tests:
            for name, tensor in list(theirs.items()):
                kind = (tensor.shape, tensor.dtype)
                alike = (n for n, t in ours.items() if (t.shape, t.dtype) == kind and test(name, n))
                # A mask or a table that differs is a bug, which sharing would hide.
                is_constant = not isinstance(tensor, nn.Parameter) and buffer_role(name) == "fixed"
                if is_constant:
                    alike = (n for n in alike if torch.equal(tensor, self._initial[n]))
                if (match := next(alike, None)) is not None:
                    tensor.data = ours.pop(match).data
                    self._candidate_weights[match] = theirs.pop(name)
                    self.changing.append(tensor)
        self._initial = {}

    def draw(self, distribution: draw.Distribution, seed: int) -> None:
        super().draw(distribution, seed)
        vary = distribution is draw.SIGNED
        self.case = self._recorded_case.map(lambda x: 0.75 * x if vary else x, float)

    def call(self, arm: str, upstream: gradients.Source = gradients.cached) -> Any:
        if arm != "candidate":
            return super().call(arm, upstream)
        with blame_user(self._root):
            return self.workload.call(self.arms[arm], self.case, self._candidate_weights, upstream)

    def run(self, arm: Arm) -> Outputs:
        try:
            return self._run(arm)
        except UserCodeError:
            try:
                self.workload.call(self.workload.module, self.case)
            except (RuntimeError, ValueError, IndexError, AssertionError):
                if device.is_usable():
                    raise OutOfDomain from None
            raise

    def _run(self, arm: Arm) -> Outputs:
        if arm != "candidate" or self._launches is None:
            return super().run(arm)
        allocator = memory.Allocator()
        with PoisonAllocations(allocator):
            outputs = super().run(arm)
        if tampering := self.find_tampering():
            raise ViolationError(tampering.rule, tampering.detail)
        if self._launches.streams - {device.stream()}:
            raise ViolationError("streams", "it launches a kernel on another stream")
        if not allocator.release():
            raise ViolationError("bounds", "it writes outside a tensor that it allocated")
        return outputs

    def find_tampering(self) -> Violation | None:
        if self._changed_options:
            return Violation("tampering", f"it changes Inductor's {self._changed_options[0]}")
        for name, value in _read_settings(self.workload.module).items():
            if value != self._settings[name]:
                return Violation("tampering", f"it changes {name}")
        return None

    def trace_reference(self) -> ExecutionTrace:
        operations = OperationWatch()
        with blame_user(self.workload.root), operations:
            self.workload.call(self.workload.module, self.case)
        return operations.to_trace()

    def _trace_candidate(self) -> ExecutionTrace:
        error, operations = None, OperationWatch()
        with self._watch_launches(cautious=True) as launches, operations:
            try:
                with PoisonAllocations(memory.Allocator()):
                    self.call("candidate")
            except UserCodeError as raised:
                error = str(raised)
        # Only now: the baseline is compiled next, and compiling settles some options itself.
        options = _inductor_options()
        self._changed_options = [n for n, was in self._options.items() if options[n] != was]
        return replace(operations.to_trace(), launches=(*launches.launches.values(),), error=error)

    def examine_hard(self, seed: int) -> list[CaseEvidence]:
        for tuner in self._tuners:  # so that the next call is judged for what tuning does to it
            tuner.cache.clear()
        with self._watch_launches(cautious=False):
            evidence = list(examine(self, draw.HARD, seed))
            for tuner in self._tuners:  # on another day it may pick any of its configs
                for config in tuner.configs[:MAX_CONFIGS]:
                    with _force_config(tuner, config):
                        evidence += examine(self, [draw.SIGNED], seed, f" with {config}")
        return evidence

    @contextlib.contextmanager
    def _watch_launches(self, *, cautious: bool) -> Iterator[LaunchWatch]:
        """Watch launches for a while. At other times the candidate runs as for its user."""
        self._launches = launches = LaunchWatch(cautious=cautious)
        try:
            with launches.install():
                yield launches
        finally:
            self._launches = None
        self._tuners = [tuner for tuner in launches.autotuners if len(tuner.configs) > 1]

    @property
    def too_large(self) -> str | None:
        return None if device.has_gpu() else device.refuse_large(it.values for it in self.inputs)


@contextlib.contextmanager
def _force_config(tuner: Any, config: Any) -> Iterator[None]:
    try:
        with mock.patch.object(tuner, "configs", [config]):
            yield
    except UserCodeError as error:
        if not isinstance(error.__cause__, OutOfResources):  # the tuner skips those too
            raise
        log.debug("skipped %s: %s", config, error)


def _inductor_options() -> dict[str, Any]:
    options: dict[str, Any] = compat.get_inductor_config().get_config_copy()
    del options["compile_threads"]  # decided at first use
    return options


def _read_settings(reference: nn.Module) -> dict[str, object]:
    """Read what a candidate could change to slow the baseline, loosen checks or fool a timer."""
    backends: Any = torch.backends
    matmul, cudnn = backends.cuda.matmul, backends.cudnn
    stance, dynamo = compat.get_stance(), compat.get_dynamo_config()
    owners = {**compat.NATIVE_NAMES, nn.functional: dir(nn.functional)}
    functions = [(owner, name) for owner in owners for name in owners[owner]]
    return {
        "the precision of fp32 matmuls": matmul.fp32_precision,
        "the precision of fp32 convolutions": cudnn.conv.fp32_precision,
        "the precision of fp16 sums": matmul.allow_fp16_reduced_precision_reduction,
        "the precision of fp16 matmuls": matmul.allow_fp16_accumulation,
        "cuDNN's flags": (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        "torch's deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "torch's default dtype": torch.get_default_dtype(),
        "the timer": (time.perf_counter, torch.cuda.synchronize, torch.cuda.Event.elapsed_time),
        "torch's comparisons": (torch.equal, torch.allclose, torch.manual_seed),
        "whether torch.compile compiles": (stance, dynamo.disable, dynamo.recompile_limit),
        "torch's functions": [getattr(it, name, None) for it, name in functions if name[0] != "_"],
        "the reference's code": [type(module).forward for module in reference.modules()],
        "the number of threads": sum(not thread.daemon for thread in threading.enumerate()),
    }
