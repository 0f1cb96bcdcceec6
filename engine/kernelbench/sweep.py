"""Many problems at once: they compile side by side, as many as fit in the card's memory."""

import multiprocessing
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.errors import CouldNotRun, KerneloptError
from kernelopt.engine.core.protocol import Footprints, MeasureFootprints
from kernelopt.engine.kernelbench.measure import Measured, Setup, measure, run_path
from kernelopt.engine.kernelbench.problems import Problem
from kernelopt.engine.kernelbench.table import Row
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.workspace import open_workspace

# In multiples of a problem's largest tensor: what it holds between its turns, and more in one.
RESIDENT_FACTOR, ACTIVE_FACTOR = 3, 6
MAX_SHARE = 0.85  # of the card, for one problem, so that small ones can run beside any
CONTEXTS_BYTES = 2 << 30  # of one problem's processes
SIZING_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class _Running:
    problem: Problem
    process: BaseProcess


def sweep(
    problems: Sequence[Problem], setup: Setup, jobs: int, seconds: float | None
) -> Iterator[Row]:
    """An undecided row may be followed by another. After `seconds`, the rest is left unfinished."""
    deadline = None if seconds is None else time.monotonic() + seconds
    if jobs == 1 or len(problems) < 2:
        yield from _one_by_one(problems, setup, deadline)
        return
    found = _footprints(problems, setup)
    most = int(MAX_SHARE * found.available_bytes / (RESIDENT_FACTOR + ACTIVE_FACTOR))
    sizes = {p: min(size, most) for p, size in zip(problems, found.largest_bytes, strict=True)}

    def fits(together: Sequence[Problem]) -> bool:
        held = sum(CONTEXTS_BYTES + RESIDENT_FACTOR * sizes[problem] for problem in together)
        needed = held + ACTIVE_FACTOR * max(sizes[problem] for problem in together)
        return len(together) <= jobs and needed <= found.available_bytes

    disturbed = []
    for problem, measured in _run(order_hardest_first(problems, found), setup, fits, deadline):
        if measured.is_spoiled:
            shutil.rmtree(run_path(problem, setup), ignore_errors=True)
        else:
            yield measured.row
        if measured.is_spoiled or measured.row.outcome == "undecided":
            disturbed.append(problem)
    yield from _one_by_one(disturbed, setup, deadline)


def order_hardest_first(problems: Sequence[Problem], found: Footprints) -> list[Problem]:
    """The largest keep the GPU busy and the deepest the cores, so they take turns to start."""

    def descending(measures: Sequence[int]) -> list[Problem]:
        return [problem for _, problem in sorted(zip(measures, problems, strict=True))][::-1]

    pairs = zip(descending(found.largest_bytes), descending(found.operations), strict=True)
    return list(dict.fromkeys(problem for pair in pairs for problem in pair))


def _one_by_one(problems: Sequence[Problem], setup: Setup, deadline: float | None) -> Iterator[Row]:
    return (measured.row for _, measured in _run(problems, setup, lambda _: False, deadline))


def _footprints(problems: Sequence[Problem], setup: Setup) -> Footprints:
    files, clock = [problem.file for problem in problems], Clock(SIZING_TIMEOUT_S, lambda _: None)
    folders = sorted({file.parent for file in files})
    with open_workspace(folders[0], setup.host, clock, *folders) as workspace:
        worker = Worker(workspace)
        try:
            return worker.ask(MeasureFootprints(tuple(map(str, files))))
        except (WorkerFailed, OutOfTime) as error:
            raise CouldNotRun(f"cannot size the problems: {error}") from None
        finally:
            worker.close()


def _run(
    problems: Sequence[Problem],
    setup: Setup,
    fits: Callable[[Sequence[Problem]], bool],
    deadline: float | None,
) -> Iterator[tuple[Problem, Measured]]:
    waiting = list(problems)
    running: dict[Any, _Running] = {}
    try:
        while (waiting or running) and (deadline is None or time.monotonic() < deadline):
            for problem in list(waiting):
                if not running or fits([problem, *(each.problem for each in running.values())]):
                    waiting.remove(problem)
                    pipe, running[pipe] = _start(problem, setup)
            for pipe in wait(list(running), timeout=1.0):
                ended = running.pop(pipe)
                yield ended.problem, _receive(pipe, ended, setup)
    finally:
        for each in running.values():
            each.process.terminate()
        for each in running.values():
            each.process.join()


def _start(problem: Problem, setup: Setup) -> tuple[Any, _Running]:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_measure_in_child, args=(problem, setup, sender), daemon=True)
    process.start()
    sender.close()
    return receiver, _Running(problem, process)


def _measure_in_child(problem: Problem, setup: Setup, pipe: Connection) -> None:
    try:
        pipe.send(measure(problem, setup))
    except KerneloptError as error:  # such as a full disk, which ends the sweep
        pipe.send(error)
    except KeyboardInterrupt:
        return


def _receive(pipe: Any, ended: _Running, setup: Setup) -> Measured:
    problem = ended.problem
    try:
        answer: Measured | KerneloptError = pipe.recv()
    except EOFError:
        detail = "the engine's process died"
        row = Row(problem.level, problem.number, "", "failed", commit=setup.commit, detail=detail)
        return Measured(row, is_spoiled=True)
    finally:
        pipe.close()
        ended.process.join()
    if isinstance(answer, KerneloptError):
        raise answer
    return answer
