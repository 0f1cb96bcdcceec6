"""A sweep runs many problems in parallel processes, as many as fit in the GPU's memory."""

import logging
import multiprocessing
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.errors import CouldNotRun, KerneloptError
from kernelopt.engine.core.protocol import Footprints, MeasureFootprints
from kernelopt.engine.kernelbench.measure import Measured, Setup, locate_run, measure
from kernelopt.engine.kernelbench.problems import Problem
from kernelopt.engine.kernelbench.table import Row
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.workspace import open_workspace

log = logging.getLogger(__name__)

# In multiples of a problem's largest tensor: what it always holds, and more with the GPU lock.
RESIDENT_FACTOR, ACTIVE_FACTOR = 3, 6
MAX_SHARE = 0.85  # of GPU memory, for one problem, so that small ones can run beside any
CONTEXTS_BYTES = 2 << 30  # of one problem's processes
SIZING_TIMEOUT_S = 600.0


def sweep(
    problems: Sequence[Problem], setup: Setup, jobs: int, seconds: float | None
) -> Iterator[Row]:
    """Yield rows for up to `seconds`. A problem that others disturbed is run again, alone."""
    deadline = None if seconds is None else time.monotonic() + seconds
    if jobs == 1 or len(problems) < 2:
        yield from (measured.row for _, measured in _run(problems, setup, deadline))
        return
    found = _measure_footprints(problems, setup)
    max_size = int(MAX_SHARE * found.available_bytes / (RESIDENT_FACTOR + ACTIVE_FACTOR))
    sizes = {p: min(size, max_size) for p, size in zip(problems, found.largest_bytes, strict=True)}

    def fits(together: Sequence[Problem]) -> bool:
        held = sum(CONTEXTS_BYTES + RESIDENT_FACTOR * sizes[problem] for problem in together)
        needed = held + ACTIVE_FACTOR * max(sizes[problem] for problem in together)
        return len(together) <= jobs and needed <= found.available_bytes

    disturbed = []
    for problem, measured in _run(order_hardest_first(problems, found), setup, deadline, fits):
        if measured.needs_rerun:
            shutil.rmtree(locate_run(problem, setup), ignore_errors=True)
        else:
            yield measured.row
        if measured.needs_rerun or measured.row.outcome == "undecided":
            disturbed.append(problem)
    yield from (measured.row for _, measured in _run(disturbed, setup, deadline))


def order_hardest_first(problems: Sequence[Problem], found: Footprints) -> list[Problem]:
    """Interleave the largest problems, which load the GPU, and the deepest, which load the CPU."""

    def rank(measures: Sequence[int]) -> list[Problem]:
        return [problem for _, problem in sorted(zip(measures, problems, strict=True))][::-1]

    pairs = zip(rank(found.largest_bytes), rank(found.operations), strict=True)
    return list(dict.fromkeys(problem for pair in pairs for problem in pair))


def _measure_footprints(problems: Sequence[Problem], setup: Setup) -> Footprints:
    files, clock = [problem.file for problem in problems], Clock(SIZING_TIMEOUT_S, log.debug)
    folders = sorted({file.parent for file in files})
    with open_workspace(folders[0], setup.host, clock, *folders) as workspace:
        try:
            with closing(Worker(workspace)) as worker:
                return worker.ask(MeasureFootprints(tuple(map(str, files))))
        except (WorkerFailed, OutOfTime) as error:
            raise CouldNotRun(f"cannot size the problems: {error}") from None


def _run(
    problems: Sequence[Problem],
    setup: Setup,
    deadline: float | None,
    fits: Callable[[Sequence[Problem]], bool] = lambda _: False,
) -> Iterator[tuple[Problem, Measured]]:
    """Run problems in parallel where `fits` allows it, and otherwise one at a time."""
    waiting = list(problems)
    running: dict[Any, tuple[Problem, BaseProcess]] = {}
    try:
        while (waiting or running) and (deadline is None or time.monotonic() < deadline):
            for problem in list(waiting):
                if not running or fits([problem, *(other for other, _ in running.values())]):
                    waiting.remove(problem)
                    pipe, process = _start(problem, setup)
                    running[pipe] = problem, process
            for pipe in wait(list(running), timeout=1.0):
                problem, process = running.pop(pipe)
                yield problem, _receive(pipe, problem, process, setup)
    finally:
        for _, process in running.values():
            process.terminate()
        for _, process in running.values():
            process.join()


def _start(problem: Problem, setup: Setup) -> tuple[Any, BaseProcess]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_measure_in_child, args=(problem, setup, sender), daemon=True)
    process.start()
    sender.close()
    return receiver, process


def _measure_in_child(problem: Problem, setup: Setup, pipe: Connection) -> None:
    try:
        pipe.send(measure(problem, setup))
    except KerneloptError as error:  # such as a full disk, which ends the sweep
        pipe.send(error)
    except KeyboardInterrupt:
        log.debug("problem %s was interrupted", problem)


def _receive(pipe: Any, problem: Problem, process: BaseProcess, setup: Setup) -> Measured:
    try:
        answer: Measured | KerneloptError = pipe.recv()
    except EOFError:
        row = Row(problem.level, problem.number, "", "failed", detail="the engine's process died")
        row = replace(row, commit=setup.commit, precision=setup.precision)
        return Measured(row, needs_rerun=True)
    finally:
        pipe.close()
        process.join()
    if isinstance(answer, KerneloptError):
        raise answer
    return answer
