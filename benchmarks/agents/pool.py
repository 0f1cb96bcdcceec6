"""Steps side by side, as many as fit in the GPU's memory. They share it by its lock."""

import contextlib
import math
import tempfile
import time
import traceback
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from dataclasses import replace
from pathlib import Path

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.protocol import MeasureFootprints
from kernelopt.engine.kernelbench.sweep import (
    ACTIVE_FACTOR,
    CONTEXTS_BYTES,
    RESIDENT_FACTOR,
    SIZING_TIMEOUT_S,
)
from kernelopt.engine.processes.client import Worker
from kernelopt.engine.processes.workspace import open_workspace

UNSIZED_BYTES = 1 << 30  # a command or a factory cannot be sized without running it


def run_steps(trials, settings, host, jobs, seconds):
    """No step is begun after `seconds`."""
    last_start = time.monotonic() + seconds
    sizes, available = sizes_of(trials, host) if jobs > 1 else (dict.fromkeys(trials, 0), 0)

    def fits(together):
        held = sum(CONTEXTS_BYTES + RESIDENT_FACTOR * sizes[trial] for trial in together)
        needed = held + ACTIVE_FACTOR * max(sizes[trial] for trial in together)
        return len(together) <= jobs and needed <= available

    waiting, running = sorted(trials, key=sizes.get), {}
    with ProcessPoolExecutor(jobs) as pool:
        while waiting and time.monotonic() < last_start:
            if not running or fits([waiting[0], *running.values()]):
                trial = waiting.pop(0)
                running[pool.submit(step, trial, settings, host)] = trial
            else:
                for done in wait(running, return_when=FIRST_COMPLETED).done:
                    del running[done]


def step(trial, settings, host):
    try:
        with tempfile.TemporaryDirectory() as recordings:
            trial.step(settings, replace(host, recordings=recordings))
    except Exception:  # noqa: BLE001 - the process boundary; the next call tries it again
        traceback.print_exc()


def sizes_of(trials, host):
    places = {trial: trial.target() for trial in trials}
    files = {t: f"{root}/{it.path}" for t, (root, it) in places.items() if t.kind == "model"}
    if not files:
        return dict.fromkeys(trials, UNSIZED_BYTES), math.inf
    with (
        open_workspace(Path.cwd(), host, Clock(SIZING_TIMEOUT_S, print)) as workspace,
        contextlib.closing(Worker(workspace)) as worker,
    ):
        found = worker.ask(MeasureFootprints(tuple(files.values())))
    sizes = dict(zip(files, found.largest_bytes, strict=True))
    return dict.fromkeys(trials, UNSIZED_BYTES) | sizes, found.available_bytes
