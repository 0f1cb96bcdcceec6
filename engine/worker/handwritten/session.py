"""Answers the requests about hand-written kernels."""

import functools
import importlib.metadata
import importlib.util
import logging
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernelopt.engine.core import edit_protocol
from kernelopt.engine.core.edit_protocol import Replay, Tried
from kernelopt.engine.core.helion_protocol import Generate, Suggest, Try
from kernelopt.engine.core.measurements import Examination, Screening, Timings
from kernelopt.engine.core.protocol import Request
from kernelopt.engine.core.recording import Launch
from kernelopt.engine.gates.correctness import MAX_SCREEN_TOLERANCE
from kernelopt.engine.worker.errors import UserCodeError, ViolationError, blame_user
from kernelopt.engine.worker.handwritten import adapter, resize
from kernelopt.engine.worker.handwritten.replay import CallReplay, RecordedCall
from kernelopt.engine.worker.measure import compare, examine, timing
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.measure.inputs.storage import DRAWN_TYPES, check_canaries
from kernelopt.engine.worker.recording import command, store
from kernelopt.engine.worker.system import device, variants
from kernelopt.engine.worker.system.memory import checksum

log = logging.getLogger(__name__)

SCREEN_CALLS = 9


class KernelSession:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._call: RecordedCall | None = None  # one at a time: its inputs may fill the GPU
        self._held: CallReplay | None = None  # of that call, at one size
        self._unedited: dict[Callable[..., Any], Callable[..., Any]] = {}

    @torch.enable_grad()  # a replay changes the mode, and this restores it
    def handle(self, request: Request[Any]) -> Any:
        match request:
            case edit_protocol.Record(root, line, seconds):
                return command.record(Path(root), line, seconds)
            case edit_protocol.HasPackage(name):
                return bool(getattr(importlib.util.find_spec(name), "origin", None))
            case edit_protocol.PackageVersion(name):
                return next((it.version for it in importlib.metadata.distributions(name=name)), "")
            case edit_protocol.Fingerprint():
                return self._fingerprints(request)
            case edit_protocol.Reproduce(spec):
                return _find_difference(self._load_against_unedited(spec))
            case edit_protocol.GuessResizings(spec):
                call = self._load_call(spec)
                return tuple(resize.guess(call.saved, call.unfenced_arguments()))
            case edit_protocol.TryResizing(spec):
                return _try_resizing(self._load_against_unedited(spec), self._load_call(spec))
            case edit_protocol.ScreenEdit(spec):
                return _screen(self._load_replay(spec))
            case edit_protocol.ListLaunches(spec):
                replay = self._load_replay(spec)
                with replay.watch() as watcher, blame_user(replay.root):
                    replay.call("candidate")
                return tuple(watcher.launches)
            case edit_protocol.ExamineEdit(spec, seed, hard):
                replay = self._load_against_unedited(spec).warm_up()
                distributions = draw.HARD if hard else draw.WHOLE_MODEL
                return Examination(tuple(examine.examine(replay, distributions, seed)))
            case edit_protocol.SanitizeEdit(spec, warms_up):
                return self._call_bare(spec, warms_up=warms_up)
            case edit_protocol.TimeEdit(spec, seed, attempt, blocks):
                return _time(self._load_replay(spec).warm_up(), seed, attempt, blocks)
            case Suggest(spec) | Generate(spec) | Try(spec):
                # Helion is optional, so it is imported only when it is needed.
                from kernelopt.engine.worker.handwritten.helion import ranking

                return ranking.answer(self._load_replay(spec), request)
        raise ValueError(f"this worker does not answer {type(request).__name__}")

    def _call_bare(self, spec: Replay, *, warms_up: bool) -> None:
        call = RecordedCall(Path(spec.root), spec.call, spec.kind, self._folder)
        arguments = call.resize(spec.resizing).unfenced_arguments()
        function = call.load(spec.candidate)
        if warms_up:
            with device.unprofiled():
                arguments.call(function)
        arguments.call(function)

    def _fingerprints(self, request: edit_protocol.Fingerprint) -> dict[str, str]:
        root = Path(request.root)
        with blame_user(root):
            module = variants.load(root, request.path, request.home)
            file = variants.write_version(module, request.source, self._folder)
            adapters = {name: adapter.load(kind) for name, kind in request.functions.items()}
            return {name: it.fingerprint(module, file, name) for name, it in adapters.items()}

    def _load_against_unedited(self, spec: Replay) -> CallReplay:
        """Make the author's own code the baseline, so that errors of edits cannot add up."""
        replay = self._load_replay(spec)
        if (edited := replay.arms["baseline"]) not in self._unedited:
            kind = adapter.load(spec.kind)
            self._unedited[edited] = kind.strip_edits(edited, replay.root, spec.call)
        replay.arms["baseline"] = replay.arms["second baseline"] = self._unedited[edited]
        return replay

    def _load_call(self, spec: Replay) -> RecordedCall:
        if self._call is None or self._call.recorded.id != spec.call.id:
            self._call, self._held, self._unedited = None, None, {}
            torch.cuda.empty_cache()
            self._call = RecordedCall(Path(spec.root), spec.call, spec.kind, self._folder)
        return self._call

    def _load_replay(self, spec: Replay) -> CallReplay:
        call = self._load_call(spec)
        if self._held is None or self._held.source.resizing != spec.resizing:
            self._held = None
            torch.cuda.empty_cache()
            self._held = CallReplay(call.resize(spec.resizing))
        replay = self._held
        replay.arms["baseline"] = replay.arms["second baseline"] = call.load(spec.baseline)
        replay.arms["candidate"] = call.load(spec.candidate)
        for it in replay.inputs:  # one candidate's stray write must not be charged to the next
            it.fenced.reset_canaries()
        replay.draw(draw.RECORDED, 0)
        return replay


def _screen(replay: CallReplay) -> Screening:
    screening = replay.screen()
    if screening.violation or not device.has_gpu():
        return screening
    call, times = functools.partial(replay.call, "candidate"), []
    for _ in range(SCREEN_CALLS):
        replay.draw(draw.RECORDED, 0)
        times.append(device.cold_gpu_ms(call, timing.HOST_HEAD_START_CYCLES))
    return replace(screening, time_ms=statistics.median(times))


def _time(replay: CallReplay, seed: int, attempt: int, count: int | None) -> Timings:
    busy = timing.busy_share(attempt)
    blocks = timing.time_arms(replay, seed, count)
    blocks = blocks if count else timing.add_roofline(replay, blocks, seed)
    replay.draw(draw.RECORDED, 0)
    blocks = timing.add_gpu_times(replay, blocks, seed)
    if not count:
        replay.draw(draw.RECORDED, 0)
        calls = (functools.partial(replay.call, arm) for arm in ("baseline", "candidate"))
        before, after = map(device.peak_bytes, calls)
        blocks = replace(blocks, baseline_peak_bytes=before, candidate_peak_bytes=after)
    return Timings((blocks,), max(busy, timing.busy_share(attempt)))


def _try_resizing(replay: CallReplay, recorded: RecordedCall) -> Tried:
    """A NaN means that the call read beyond a tensor, or left a part of one unwritten."""
    arguments = recorded.unfenced_arguments(), replay.arguments
    try:
        with blame_user(replay.root):
            if not recorded.kind.shares_code(replay.arms["baseline"], *arguments):
                return Tried()
        with replay.watch() as watcher:
            tensors = [*replay.run("baseline").values(), *(it.values for it in replay.inputs)]
        check_canaries(replay.inputs)
    except (UserCodeError, ViolationError) as error:
        if not device.is_usable():
            raise
        log.debug("%s does not work: %s", replay.case, error)
        return Tried()
    has_nan = any(tensor.isnan().any() for tensor in tensors if tensor.dtype in DRAWN_TYPES)
    return Tried() if has_nan else Tried(tuple(watcher.launches), watcher.elements)


def _find_difference(replay: CallReplay) -> str | None:
    call = replay.recorded
    replay.warm_up().draw(draw.RECORDED, 0)
    with replay.watch() as first:
        try:
            outputs = replay.run("baseline")
        except ViolationError as raised:
            return raised.violation.detail
    if not {*map(_identity, call.launches)} <= {*map(_identity, first.launches)}:
        return "it makes other launches, so it depends on more than its arguments"
    if not any(launch.was_tuning for launch in call.launches):
        recorded = torch.load(store.folder() / f"{call.id}.outputs")
        for name, expected in recorded.items():
            found = compare.sample(outputs[name]).cpu() if name in outputs else expected[:0]
            is_alike = found.shape == expected.shape
            if not is_alike or compare.relative_error(expected, found) > MAX_SCREEN_TOLERANCE:
                return f"its {name} is different, so it depends on more than its arguments"
    del outputs
    return _find_hidden_state(replay, first.memory)


def _identity(launch: Launch) -> object:
    site = launch.site
    return launch.kernel, site and (site.index, site.facts, site.overlap)


def _find_hidden_state(replay: CallReplay, earlier: dict[int, Tensor]) -> str | None:
    """Look for writes to a tensor that outlives the call, which no gate would see."""
    arguments = {it.values.data_ptr() for it in replay.inputs}
    before = {place: checksum(data) for place, data in earlier.items() if place not in arguments}
    replay.draw(draw.JITTERED, 0)
    with blame_user(replay.root):
        replay.call("baseline")
    if all(torch.equal(sums, checksum(earlier[place])) for place, sums in before.items()):
        return None
    return "a kernel writes to a tensor that is neither an argument nor made in the call"
