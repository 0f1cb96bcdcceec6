"""What a worker does for each request about a hand-written kernel."""

import functools
import importlib.metadata
import importlib.util
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernelopt.engine.core import edit_protocol
from kernelopt.engine.core.edit_protocol import Replay
from kernelopt.engine.core.measurements import Examination, Screening, Timings
from kernelopt.engine.core.protocol import Request
from kernelopt.engine.core.recording import Launch
from kernelopt.engine.gates.correctness import MAX_SCREEN_TOLERANCE
from kernelopt.engine.worker.errors import ViolationError, blame_user
from kernelopt.engine.worker.handwritten import adapter
from kernelopt.engine.worker.handwritten.replay import CallReplay, RecordedCall
from kernelopt.engine.worker.handwritten.screen import compare_arms, distance, warmed
from kernelopt.engine.worker.measure import compare, timing
from kernelopt.engine.worker.measure.examine import examine
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.recording import command, store
from kernelopt.engine.worker.system import device, variants
from kernelopt.engine.worker.system.memory import checksum
from kernelopt.engine.worker.system.sources import write_kernel_file

SCREEN_CALLS = 9


class KernelSession:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held: CallReplay | None = None  # one at a time: its inputs may fill the GPU
        self._unedited: dict[Callable[..., Any], Callable[..., Any]] = {}

    def handle(self, request: Request[Any]) -> Any:
        with torch.enable_grad():  # a replay changes the mode, and this restores it
            return self._handle(request)

    def _handle(self, request: Request[Any]) -> Any:
        match request:
            case edit_protocol.Record(root, line):
                return command.record(Path(root), line)
            case edit_protocol.HasPackage(name):
                return bool(getattr(importlib.util.find_spec(name), "origin", None))
            case edit_protocol.PackageVersion(name):
                return next((it.version for it in importlib.metadata.distributions(name=name)), "")
            case edit_protocol.Fingerprint():
                return self._fingerprints(request)
            case edit_protocol.Reproduce(replay):
                return _departure(self._against_unedited(replay))
            case edit_protocol.ScreenEdit(replay):
                return _screen(self._bench(replay))
            case edit_protocol.ListLaunches(replay):
                bench = self._bench(replay)
                with bench.watching() as watcher, blame_user(bench.root):
                    bench.call("candidate")
                return tuple(watcher.launches)
            case edit_protocol.ExamineEdit(replay, seed, hard):
                bench = warmed(self._against_unedited(replay))
                distributions = draw.HARD if hard else draw.WHOLE_MODEL
                return Examination(tuple(examine(bench, distributions, seed)))
            case edit_protocol.SanitizeEdit(replay):
                call = RecordedCall(Path(replay.root), replay.call, replay.kind, self._folder)
                call.unfenced_arguments().call(call.load(replay.candidate))
                return None
            case edit_protocol.TimeEdit(replay, seed, attempt):
                return _time(warmed(self._bench(replay)), seed, attempt)
            case edit_protocol.AskAdapter(replay, question):
                return adapter.load(replay.kind).answer(self._bench(replay), question)
        raise ValueError(f"this worker does not answer {type(request).__name__}")

    def _fingerprints(self, request: edit_protocol.Fingerprint) -> dict[str, str]:
        root = Path(request.root)
        with blame_user(root):
            module = variants.load(root, request.path, request.home)
            file = Path(module.__file__ or "")
            if request.source.encode() != file.read_bytes():
                file = write_kernel_file(self._folder, request.source)
            kinds = request.functions.items()
            return {
                name: adapter.load(kind).fingerprint(module, file, name) for name, kind in kinds
            }

    def _against_unedited(self, replay: Replay) -> CallReplay:
        """Errors count from the author's own code, so that successive edits cannot add up."""
        bench = self._bench(replay)
        if (edited := bench.arms["baseline"]) not in self._unedited:
            kind = adapter.load(replay.kind)
            self._unedited[edited] = kind.unedited(edited, bench.root, replay.call)
        bench.arms["baseline"] = bench.arms["second baseline"] = self._unedited[edited]
        return bench

    def _bench(self, replay: Replay) -> CallReplay:
        if self._held is None or self._held.recorded.id != replay.call.id:
            self._held, self._unedited = None, {}
            torch.cuda.empty_cache()
            self._held = CallReplay(Path(replay.root), replay.call, replay.kind, self._folder)
        bench = self._held
        bench.arms["baseline"] = bench.arms["second baseline"] = bench.load(replay.baseline)
        bench.arms["candidate"] = bench.load(replay.candidate)
        for it in bench.inputs:  # one candidate's stray write must not be charged to the next
            it.fenced.reset_canaries()
        bench.draw(draw.RECORDED, 0)
        return bench


def _screen(bench: CallReplay) -> Screening:
    screening = compare_arms(bench)
    is_timed = device.has_gpu() and not screening.violation
    return replace(screening, time_ms=_gpu_ms(bench) if is_timed else None)


def _gpu_ms(bench: CallReplay) -> float:
    times = []
    for _ in range(SCREEN_CALLS):
        bench.draw(draw.RECORDED, 0)
        device.flush_l2()
        torch.cuda._sleep(timing.HOST_HEAD_START_CYCLES)
        times.append(device.gpu_ms(functools.partial(bench.call, "candidate")))
    return statistics.median(times)


def _time(bench: CallReplay, seed: int, attempt: int) -> Timings:
    busy = timing.busy_share(attempt)
    blocks = timing.add_roofline(bench, timing.time_arms(bench, seed), seed)
    bench.draw(draw.RECORDED, 0)
    blocks = timing.add_gpu_times(bench, blocks, seed)
    return Timings((blocks,), max(busy, timing.busy_share(attempt)))


def _departure(bench: CallReplay) -> str | None:
    call = bench.recorded
    warmed(bench).draw(draw.RECORDED, 0)
    with bench.watching() as first:
        try:
            outputs = bench.run("baseline")
        except ViolationError as raised:
            return raised.violation.detail
    if not {*map(_identity, call.launches)} <= {*map(_identity, first.launches)}:
        return "it makes other launches, so it depends on more than its arguments"
    if not any(launch.was_tuning for launch in call.launches):
        recorded = torch.load(store.folder() / f"{call.id}.outputs")
        for name, expected in recorded.items():
            found = compare.sample(outputs[name]).cpu() if name in outputs else expected[:0]
            if found.shape != expected.shape or distance(expected, found) > MAX_SCREEN_TOLERANCE:
                return f"its {name} is different, so it depends on more than its arguments"
    del outputs
    return _hidden_state(bench, first.memory)


def _identity(launch: Launch) -> object:
    return launch.kernel, launch.site and (
        launch.site.index,
        launch.site.facts,
        launch.site.overlap,
    )


def _hidden_state(bench: CallReplay, earlier: dict[int, Tensor]) -> str | None:
    """No gate would see what a kernel writes to a tensor that outlives the call."""
    arguments = {it.values.data_ptr() for it in bench.inputs}
    before = {place: checksum(data) for place, data in earlier.items() if place not in arguments}
    bench.draw(draw.JITTERED, 0)
    with blame_user(bench.root):
        bench.call("baseline")
    if all(torch.equal(sums, checksum(earlier[place])) for place, sums in before.items()):
        return None
    return "a kernel writes to a tensor that is neither an argument nor made in the call"
