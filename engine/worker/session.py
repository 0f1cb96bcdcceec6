"""Answers the requests of a worker that launches kernels."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from triton.runtime.cache import triton_key

from kernelopt.engine.core import protocol
from kernelopt.engine.core.comparison_protocol import SIDE_REQUESTS
from kernelopt.engine.core.edit_protocol import Rehearse
from kernelopt.engine.core.measurements import Blocks, Capture, CaseEvidence, Examination, Timings
from kernelopt.engine.core.protocol import LoadedReference
from kernelopt.engine.core.types import Target
from kernelopt.engine.gates.performance import MAX_BUSY_SHARE, PROBES_S
from kernelopt.engine.worker import compat, errors
from kernelopt.engine.worker.comparison.session import SideSession
from kernelopt.engine.worker.graph.kernels import launch_bare
from kernelopt.engine.worker.graph.matches import ModelMatches
from kernelopt.engine.worker.graph.tap import GraphTap
from kernelopt.engine.worker.handwritten.session import KernelSession
from kernelopt.engine.worker.inductor.captured import CapturedModel
from kernelopt.engine.worker.inductor.patched import PatchedModel
from kernelopt.engine.worker.inductor.replay import load_plan
from kernelopt.engine.worker.inductor.tap import Taps
from kernelopt.engine.worker.measure import examine, timing
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.model import costs, footprint, workload
from kernelopt.engine.worker.model.pair import ModelPair
from kernelopt.engine.worker.model.submission import SubmissionPair, build_candidate
from kernelopt.engine.worker.recording import command, store
from kernelopt.engine.worker.system import device, origins

# Each compiled copy of a model takes its own entries in Dynamo's cache.
COMPILED_COPIES = 8


class Session:
    """A session keeps the models that earlier requests loaded, for later ones to measure."""

    def __init__(self, folder: Path, *, warms_up: bool) -> None:
        self._folder = folder
        self._captured: CapturedModel
        self._matches: ModelMatches
        self._patched: PatchedModel | None = None
        self._model: ModelPair
        self._kernels = KernelSession(folder)
        self._side = SideSession(folder, compat.get_dynamo_config().recompile_limit)
        compat.get_dynamo_config().recompile_limit *= COMPILED_COPIES
        compat.get_dynamo_config().accumulated_recompile_limit *= COMPILED_COPIES
        compat.import_inductor()  # now, while the engine is not yet waiting
        origins.keep_stack_traces()  # in every worker, since they share Inductor's cache
        if warms_up:  # the first compile of a process spends seconds on hashes and imports
            compat.hash_torch()
            triton_key()
            store.preload_helion()

    def handle(self, request: protocol.Request[Any]) -> Any:
        match request:
            case protocol.Describe():
                return device.environment()
            case protocol.CaptureModel():
                return self._capture(request)
            case protocol.ScreenMatch(match, form, draft):
                return self._matches.screen(match, form, draft)
            case protocol.ExamineMatch(match, form, seed, draft):
                return self._matches.examine(match, form, seed, draft)
            case protocol.ListFormLaunches(match, form):
                return self._matches.list_launches(match, form)
            case protocol.SanitizeForm(launches, shares_buffers):
                return launch_bare(launches, self._folder, shares_buffers=shares_buffers)
            case protocol.Regenerate(options):
                return self._captured.regenerate_plans(options)
            case protocol.Screen(region, plan, best_ms):
                return self._captured.load_replay(region).screen(plan, best_ms)
            case protocol.ExamineRegion(region, plan, seed):
                replay = self._captured.load_replay(region)
                replay.set_candidate(plan)
                return Examination(tuple(examine.examine(replay, replay.distributions, seed)))
            case protocol.SanitizePlan():
                return self._run_on_zeros(request)
            case protocol.SanitizeSubmission(reference, candidate, train):
                loaded = _load_kernelbench_model(Path(reference), train)
                loaded.module = build_candidate(Path(candidate), loaded)
                loaded.call(loaded.module, loaded.cases[0])
                return None
            case protocol.LoadPatched():
                self._patched = PatchedModel(request)
                self._model = self._patched.pair
                return self._patched.count_launches()
            case protocol.SwapPatch(folder):
                assert self._patched
                self._patched.swap(Path(folder))
                return self._patched.count_launches()
            case protocol.LoadReference(path, train):
                return self._load_reference(Path(path), train)
            case protocol.LoadCandidate(path):
                assert isinstance(self._model, SubmissionPair)
                return self._model.load_candidate(Path(path))
            case protocol.ExamineModel(seed, depth):
                return Examination(tuple(self._examine_model(seed, depth)))
            case protocol.TimeModel(seed, times_only, attempt):
                return self._time_model(seed, attempt, times_only=times_only)
            case protocol.TimeBesideOptions(options, seed):
                assert self._patched
                self._patched.add_arm("second baseline", options)
                return self._time_model(seed, times_only=True)
            case Rehearse(root, target):
                return command.rehearse(Path(root), target, self._folder)
            case protocol.MeasureFootprints(paths):
                return footprint.measure(paths)
        return (self._side if isinstance(request, SIDE_REQUESTS) else self._kernels).handle(request)

    def _capture(self, request: protocol.CaptureModel) -> Capture:
        target, rewrites = request.target, request.rewrites
        os.environ["KERNELOPT_DISABLE"] = "1"  # errors must not compound over pull requests
        taps, graph_tap = Taps(), GraphTap(rewrites)
        try:
            loaded = workload.load(Path(request.root), target)
        except errors.TooLarge as error:
            return Capture(device.environment(), "", target.path, too_large=str(error))
        # Rewritten graphs are not the command's. The capture before this one was proven.
        with contextlib.nullcontext() if rewrites else loaded.proving():
            self._captured = CapturedModel(loaded, taps, self._folder)
        capture = self._captured.capture()
        if device.has_gpu():
            capture = capture if request.is_brief else costs.add_capture_costs(loaded, capture)
            capture = costs.add_arithmetic_rate(loaded, capture)
        self._matches = ModelMatches(loaded, graph_tap, self._folder)
        if capture.too_large:
            return capture
        return replace(capture, matches=self._matches.describe(request.measures_matches))

    def _run_on_zeros(self, request: protocol.SanitizePlan) -> None:
        buffers = [
            torch.zeros(numel, dtype=getattr(torch, dtype), device=device.current())
            for dtype, numel in request.buffers
        ]
        pointers = [buffers[buffer][offset:] for buffer, offset in request.pointers]
        # With scratch buffers of their own, the sanitizer sees a step from one into the next.
        load_plan(request.plan, self._folder, torch.empty)(device.stream(), pointers, request.sizes)

    def _load_reference(self, path: Path, train: bool) -> LoadedReference:
        try:
            loaded = _load_kernelbench_model(path, train)
        except errors.TooLarge as error:
            return LoadedReference(device.environment(), too_large=str(error))
        self._model = pair = SubmissionPair(loaded)
        return LoadedReference(device.environment(), pair.trace_reference(), pair.too_large)

    def _add_baseline(self, arm: str) -> None:
        if arm not in self._model.arms and self._patched:
            self._patched.add_arm(arm)
        elif arm not in self._model.arms:
            self._model.arms[arm] = self._model.workload.compile()

    def _examine_model(self, seed: int, depth: str) -> list[CaseEvidence]:
        pair, cases = self._model, self._model.workload.cases
        self._add_baseline("baseline")
        if isinstance(pair, SubmissionPair) and depth == "kernel":
            pair.learn_special_values()
            return pair.examine_hard(seed)
        evidence: list[CaseEvidence] = []
        for case in cases:
            pair.case = case
            pair.learn_special_values()
            label = f" ({pair.case})" if len(cases) > 1 else ""
            evidence += examine.examine(pair, draw.WHOLE_MODEL, seed, label)
        return evidence

    def _time_model(self, seed: int, attempt: int | None = None, *, times_only: bool) -> Timings:
        pair = self._model
        self._add_baseline("baseline")
        self._add_baseline("second baseline")
        busy, blocks = [timing.busy_share(attempt or 0)], []
        if attempt in range(len(PROBES_S) - 1) and busy[0] > MAX_BUSY_SHARE:
            return Timings((), busy[0])  # the engine would drop the timing, and ask again
        for case in pair.workload.cases:
            pair.case = case
            timed = timing.time_arms(pair, seed)
            blocks.append(timed if times_only else _add_evidence(pair, timed, seed))
            busy.append(timing.busy_share(attempt or 0))
        violation = pair.find_tampering() if isinstance(pair, SubmissionPair) else None
        return Timings(tuple(blocks), max(busy), violation=violation)


def _add_evidence(pair: ModelPair, blocks: Blocks, seed: int) -> Blocks:
    blocks = timing.add_roofline(pair, blocks, seed)
    if isinstance(pair, SubmissionPair):
        return timing.add_gpu_times(pair, blocks, seed)
    return costs.add_costs(pair, blocks)


def _load_kernelbench_model(path: Path, train: bool) -> workload.Workload:
    target = Target(path.name, path.name, train=train, compile={"dynamic": False})
    loaded = workload.load(path.parent, target)
    for tensor in loaded.cases[0].tensors().values():
        tensor.requires_grad_(train and tensor.is_floating_point())
    return loaded
