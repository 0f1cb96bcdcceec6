"""Tries the compile settings that a model's profile suggests. The result is only advice."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.comparison import Setting, SettingTrial
from kernelopt.engine.core.comparison_protocol import LoadSide, TimeOptions
from kernelopt.engine.core.errors import KerneloptError
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import Target, TargetResult
from kernelopt.engine.gates import performance
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.pool import fresh_seed
from kernelopt.engine.processes.workspace import Workspace
from kernelopt.engine.report.advice import MIN_IDLE_SHARE
from kernelopt.engine.store.journal import Journal

OPTIONS: dict[Setting, str] = {"cuda-graphs": "triton.cudagraphs", "freezing": "freezing"}
MIN_SPEEDUP = 1.05  # less is not worth a setting's catch
MAX_S = 120.0  # for one model
_KEY = "settings tried"


def add_trials(
    target: Target, result: TargetResult, workspace: Workspace, journal: Journal
) -> TargetResult:
    """Return the result with the settings that the time left allows to be measured."""
    if not (result.is_final and (settings := [*_suggest(target, result)])):
        return result
    trials = journal.recall(target.name, _KEY, tuple[SettingTrial, ...])
    if trials is None and workspace.clock.left_s > 0:
        trials = tuple(_measure(target, settings, workspace))
        journal.note(target.name, _KEY, trials)
    return replace(result, settings_tried=trials or ())


def _suggest(target: Target, result: TargetResult) -> Iterator[Setting]:
    if not (profile := result.profile) or target.compile_hint:
        return
    if profile.busy_ms and profile.busy_ms <= (1 - MIN_IDLE_SHARE) * profile.call_ms:
        yield "cuda-graphs"
    # Freezing folds a batch norm into the convolution before it.
    has_norm = any("batch_norm" in name for region in result.regions for name in region.kernels)
    has_convolution = any("convolution" in call.name for call in result.library_calls)
    if has_norm and has_convolution and not target.train:
        yield "freezing"


def _measure(target: Target, settings: list[Setting], workspace: Workspace) -> list[SettingTrial]:
    trials = []
    with (
        ignoring("trying other settings", WorkerFailed, OutOfTime, KerneloptError),
        workspace.clock.limit(MAX_S),
        contextlib.closing(Worker(workspace)) as worker,
    ):
        for setting in settings:
            workspace.clock.say(f"trying {setting} on {target.name}, for advice")
            if setting == settings[0]:
                worker.set_up(LoadSide(str(workspace.root), target))
            timings = worker.ask(TimeOptions({OPTIONS[setting]: True}, fresh_seed()))
            if (verdict := performance.judge(timings, MIN_SPEEDUP)).status != "inconclusive":
                [case] = map(performance.summarize, timings.cases)
                times = case.baseline_ms, case.optimized_ms, case.speedup
                trials.append(SettingTrial(setting, *times, is_gain=verdict.passed))
    return trials
