"""What a worker that launches kernels does for each request."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
import torch._inductor.compile_fx  # imported now, while the engine is not yet waiting

from kernelopt.engine.core import protocol
from kernelopt.engine.core.measurements import Blocks, Capture, CaseEvidence, Examination, Timings
from kernelopt.engine.core.protocol import ExecutionTrace, LoadedReference
from kernelopt.engine.core.types import Target
from kernelopt.engine.worker.errors import TooLarge, ViolationError
from kernelopt.engine.worker.handwritten.session import KernelSession
from kernelopt.engine.worker.inductor.captured import CapturedModel
from kernelopt.engine.worker.inductor.patched import PatchedModel
from kernelopt.engine.worker.inductor.replay import load_plan
from kernelopt.engine.worker.inductor.tap import Taps
from kernelopt.engine.worker.measure import timing
from kernelopt.engine.worker.measure.examine import examine
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.model import costs, footprint, workload
from kernelopt.engine.worker.model.pair import ModelPair
from kernelopt.engine.worker.model.submission import SubmissionPair, build_candidate
from kernelopt.engine.worker.system import device

# Each compiled copy of a model takes its own entries in Dynamo's cache.
COMPILED_COPIES = 8


class Session:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._captured: CapturedModel
        self._patched: PatchedModel | None = None
        self._model: ModelPair
        self._kernels = KernelSession(folder)
        torch._dynamo.config.recompile_limit *= COMPILED_COPIES
        torch._dynamo.config.accumulated_recompile_limit *= COMPILED_COPIES

    def handle(self, request: protocol.Request[Any]) -> Any:
        match request:
            case protocol.Describe():
                return device.environment()
            case protocol.CaptureModel(root, target):
                return self._capture(Path(root), target)
            case protocol.Regenerate(options):
                return self._captured.regenerate_plans(options)
            case protocol.Screen(region, plan, best_ms):
                return self._captured.replay(region).screen(plan, best_ms)
            case protocol.ExamineRegion(region, plan, seed):
                bench = self._captured.replay(region)
                bench.choose(plan)
                return Examination(tuple(examine(bench, bench.distributions, seed)))
            case protocol.SanitizePlan():
                return self._run_bare(request)
            case protocol.SanitizeSubmission(reference, candidate, train):
                loaded = _reference(Path(reference), train)
                loaded.module = build_candidate(Path(candidate), loaded)
                loaded.call(loaded.module, loaded.cases[0])
                return None
            case protocol.LoadPatched():
                self._patched = PatchedModel(request)
                self._model = self._patched.bench
                return self._patched.launches()
            case protocol.SwapPatch(folder):
                assert self._patched
                self._patched.swap(Path(folder))
                return self._patched.launches()
            case protocol.LoadReference(path, train):
                return self._load_reference(Path(path), train)
            case protocol.LoadCandidate(path):
                return self._load_candidate(Path(path))
            case protocol.ExamineModel(seed, depth):
                return Examination(tuple(self._examine_model(seed, depth)))
            case protocol.TimeModel(seed, times_only, attempt):
                return self._time_model(seed, attempt, times_only=times_only)
            case protocol.TimeBesideOptions(options, seed):
                assert self._patched
                self._patched.add_arm("second baseline", options)
                return self._time_model(seed, times_only=True)
            case protocol.MeasureFootprints(paths):
                return footprint.measure(paths)
        return self._kernels.handle(request)

    def _capture(self, root: Path, target: Target) -> Capture:
        os.environ["KERNELOPT_DISABLE"] = "1"  # errors must not compound over pull requests
        taps = Taps()
        try:
            loaded = workload.load(root, target)
        except TooLarge as error:
            return Capture(device.environment(), "", target.path, too_large=str(error))
        self._captured = CapturedModel(loaded, taps, self._folder)
        capture = self._captured.capture()
        return costs.add_capture_costs(loaded, capture) if device.has_gpu() else capture

    def _run_bare(self, request: protocol.SanitizePlan) -> None:
        buffers = [
            torch.zeros(numel, dtype=getattr(torch, dtype), device=device.current())
            for dtype, numel in request.buffers
        ]
        pointers = [buffers[buffer][offset:] for buffer, offset in request.pointers]
        load_plan(request.plan, self._folder)(device.stream(), pointers, request.sizes)

    def _load_reference(self, path: Path, train: bool) -> LoadedReference:
        try:
            loaded = _reference(path, train)
        except TooLarge as error:
            return LoadedReference(device.environment(), too_large=str(error))
        self._model = bench = SubmissionPair(loaded)
        return LoadedReference(device.environment(), bench.trace_reference(), bench.too_large)

    def _load_candidate(self, path: Path) -> ExecutionTrace:
        assert isinstance(self._model, SubmissionPair)
        self._model.load_candidate(path)
        return self._model.trace_candidate()

    def _add_baseline(self, arm: str) -> None:
        if arm in self._model.arms:
            return
        if self._patched:
            self._patched.add_arm(arm)
        else:
            self._model.arms[arm] = self._model.workload.compile()

    def _examine_model(self, seed: int, depth: str) -> list[CaseEvidence]:
        bench, cases = self._model, self._model.workload.cases
        self._add_baseline("baseline")
        if isinstance(bench, SubmissionPair) and depth == "kernel":
            bench.learn_special_values()
            return bench.examine_hard(seed)
        evidence: list[CaseEvidence] = []
        for case in cases:
            bench.case = case
            bench.learn_special_values()
            label = f" ({bench.case})" if len(cases) > 1 else ""
            evidence += examine(bench, draw.WHOLE_MODEL, seed, label)
        return evidence

    def _time_model(self, seed: int, attempt: int = 0, *, times_only: bool) -> Timings:
        bench = self._model
        self._add_baseline("baseline")
        self._add_baseline("second baseline")
        busy, blocks = [timing.busy_share(attempt)], []
        for case in bench.workload.cases:
            bench.case = case
            timed = timing.time_arms(bench, seed)
            blocks.append(timed if times_only else _add_evidence(bench, timed, seed))
            busy.append(timing.busy_share(attempt))
        timings = Timings(tuple(blocks), max(busy))
        try:
            if isinstance(bench, SubmissionPair):
                bench.check_settings()
        except ViolationError as raised:
            return dataclasses.replace(timings, violation=raised.violation)
        return timings


def _add_evidence(bench: ModelPair, blocks: Blocks, seed: int) -> Blocks:
    blocks = timing.add_roofline(bench, blocks, seed)
    if isinstance(bench, SubmissionPair):
        return timing.add_gpu_times(bench, blocks, seed)
    return costs.add_costs(bench, blocks)


def _reference(path: Path, train: bool) -> workload.Workload:
    target = Target(path.name, path.name, train=train, compile={"dynamic": False})
    loaded = workload.load(path.parent, target)
    for tensor in loaded.cases[0].tensors().values():
        tensor.requires_grad_(train and tensor.is_floating_point())
    return loaded
