"""Times the whole steps of a command that runs as in production, and counts its replacements."""

import atexit
import itertools
import os
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from kernelopt.engine.core.recording import Rehearsal
from kernelopt.engine.worker.recorder.models import ModelCall
from kernelopt.engine.worker.recorder.survey import is_first_rank
from kernelopt.engine.worker.recording import store
from kernelopt.engine.worker.recording.models import RecordedModel
from kernelopt.engine.worker.recording.process import ENOUGH
from kernelopt.runtime.hook import active

WARM_UP_STEPS = 2  # the first compiles, and the second records CUDA graphs
MIN_STEPS, ENOUGH_STEPS = 3, 30
ENOUGH_S, MAX_S = 2.0, 15.0


class StepTimer:
    """A step lasts from one of the model's calls to the next that follows an optimizer's step.

    Where no optimizer is seen to step, it lasts to the next call. Steps are marked by events on the
    GPU, so the command is never made to wait.
    """

    def __init__(self, folder: Path, model: RecordedModel) -> None:
        self._folder, self._recorded = folder, model
        self._model: object = None  # of several with one name, such as blocks, this one is timed
        self._calls: list[Any] = []
        self._updates: list[Any] = []  # those calls that follow an optimizer's step
        self._has_stepped = self._is_done = False
        self._started = 0.0
        register_optimizer_step_post_hook(self._note_step)

    def handle(self, call: ModelCall) -> Any:
        is_due = call.target.name == self._recorded.target.name and is_first_rank()
        if is_due and self._model is None:
            atexit.register(self._finish)
        if is_due and (self._model is None or call.number <= self._recorded.cases[-1]):
            self._model, self._calls, self._updates = call.model, [], []
        if is_due and call.model is self._model and not self._is_done:
            self._mark()
        return call.run()

    def _note_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._has_stepped = self._recorded.target.train

    def _mark(self) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        self._calls.append(event)
        if self._has_stepped:
            self._updates.append(event)
        self._has_stepped = False
        if len(self._calls) <= WARM_UP_STEPS + 1:
            self._started = time.monotonic()
        steps, elapsed_s = len(self._marks) - 1, time.monotonic() - self._started
        # Until an optimizer has stepped, these calls may all belong to one step.
        is_clear = bool(self._updates) or not self._recorded.target.train
        is_enough = is_clear and steps >= ENOUGH_STEPS and elapsed_s > ENOUGH_S
        if is_enough or (steps >= MIN_STEPS and elapsed_s > MAX_S):
            self._finish()
            (self._folder / ENOUGH).touch()

    @property
    def _marks(self) -> list[Any]:
        return (self._updates or self._calls)[WARM_UP_STEPS:]

    def _finish(self) -> None:
        if self._is_done:
            return
        self._is_done = True
        self._calls[-1].synchronize()
        times = [start.elapsed_time(end) for start, end in itertools.pairwise(self._marks)]
        folders = active().values()
        rehearsal = Rehearsal(
            hits=dict(sum((Counter(folder.hits) for folder in folders), Counter())),
            misses=tuple(miss for folder in folders for miss in folder.misses),
            step_ms=statistics.median(times) if len(times) >= MIN_STEPS else None,
            steps=len(times),
        )
        store.write_json(self._folder / f"{os.getpid()}.rehearsal", rehearsal)
