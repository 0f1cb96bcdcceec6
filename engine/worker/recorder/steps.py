"""Times the whole steps of a command that runs as in production, and counts its replacements."""

import atexit
import itertools
import math
import os
import statistics
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from kernelopt.engine.core.recording import Rehearsal
from kernelopt.engine.worker.recorder import lock
from kernelopt.engine.worker.recorder.models import ModelCall
from kernelopt.engine.worker.recording import store
from kernelopt.engine.worker.recording.models import RecordedModel
from kernelopt.engine.worker.recording.process import ENOUGH
from kernelopt.engine.worker.system.gpu_lock import Access
from kernelopt.runtime.hook import active

WARM_UP_STEPS = 2  # the first compiles, and the second records CUDA graphs
MIN_STEPS, ENOUGH_STEPS = 3, 30
ENOUGH_S, MAX_S = 2.0, 15.0
MAX_IDLE_S, MAX_IDLE_IN_TRAINING_S = 5.0, 90.0  # a backward pass compiles outside the call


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
        self._has_stepped = False
        self._started, self._idle_since = 0.0, math.inf
        register_optimizer_step_post_hook(self._note_step)

    def handle(self, call: ModelCall) -> Any:
        last_case = self._recorded.cases[-1]
        is_due = call.target.name == self._recorded.target.name and call.number >= last_case
        if not is_due or not lock.is_first_rank():
            return call.run()
        if self._model is None:
            self._model = call.model
            atexit.register(self._report)
            threading.Thread(target=self._stop_when_idle, daemon=True).start()
        self._idle_since = math.inf
        if call.model is self._model:
            self._mark()
        result = call.run()
        self._idle_since = time.monotonic()
        return result

    def _stop_when_idle(self) -> None:
        """Stop a command that has gone on to other work, as one does after an evaluation."""
        limit_s = MAX_IDLE_IN_TRAINING_S if self._recorded.target.train else MAX_IDLE_S
        while time.monotonic() < self._idle_since + limit_s:
            time.sleep(1.0)
        self._stop()

    def _stop(self) -> None:
        if not (enough := self._folder / ENOUGH).exists():
            self._report()
            enough.touch()

    def _note_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._has_stepped = self._recorded.target.train

    def _mark(self) -> None:
        if self._calls:  # the first call compiles
            lock.acquire(Access.ALONE)
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        self._calls.append(event)
        if self._has_stepped:
            self._updates.append(event)
        self._has_stepped = False
        if len(self._calls) <= WARM_UP_STEPS + 1:
            self._started = time.monotonic()
        steps, elapsed_s = (
            len(self._updates or self._calls) - WARM_UP_STEPS - 1,
            time.monotonic() - self._started,
        )
        # Until an optimizer has stepped, these calls may all belong to one step.
        is_clear = bool(self._updates) or not self._recorded.target.train
        is_enough = is_clear and steps >= ENOUGH_STEPS and elapsed_s > ENOUGH_S
        if is_enough or (steps >= MIN_STEPS and elapsed_s > MAX_S):
            self._stop()

    def _report(self) -> None:
        marks = (self._updates or self._calls)[WARM_UP_STEPS:]
        self._calls[-1].synchronize()
        times = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
        folders = active().values()
        rehearsal = Rehearsal(
            hits=dict(sum((Counter(folder.hits) for folder in folders), Counter())),
            misses=tuple(miss for folder in folders for miss in folder.misses),
            step_ms=statistics.median(times) if len(times) >= MIN_STEPS else None,
            steps=len(times),
        )
        store.write_json(self._folder / f"{os.getpid()}.rehearsal", rehearsal)
