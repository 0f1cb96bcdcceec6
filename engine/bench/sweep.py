"""Many problems at once: they compile side by side, as many as fit in the card's memory."""

import multiprocessing
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from kernelopt.engine.bench.measure import Measured, Setup, measure, run_path
from kernelopt.engine.bench.problems import Problem
from kernelopt.engine.bench.table import Row
from kernelopt.engine.client import Worker, WorkerFailed
from kernelopt.engine.clock import Clock, OutOfTime
from kernelopt.engine.errors import CouldNotRun, KerneloptError
from kernelopt.engine.protocol import Footprints, MeasureFootprints
from kernelopt.engine.workspace import open_workspace

# In multiples of a problem's largest tensor: what it holds between its turns, and more in one.
HELD, IN_ITS_TURN = 3, 6
CONTEXTS_BYTES = 2 << 30  # of one problem's processes
SIZING_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class _Running:
    problem: Problem
    process: BaseProcess


def sweep(
    problems: Sequence[Problem], setup: Setup, jobs: int, seconds: float | None
) -> Iterator[Row]:
    """Each row when it is final. After `seconds`, what is unfinished is left for the next sweep."""
    deadline = None if seconds is None else time.monotonic() + seconds
    is_shared = jobs > 1 and len(problems) > 1
    sizes, available = _sizes(problems, setup) if is_shared else (dict.fromkeys(problems, 0), 0)

    def fits(together: Sequence[Problem]) -> bool:
        held = sum(CONTEXTS_BYTES + HELD * sizes[problem] for problem in together)
        needed = held + IN_ITS_TURN * max(sizes[problem] for problem in together)
        return len(together) <= jobs and needed <= available

    disturbed = []
    largest_first = sorted(problems, key=lambda problem: -sizes[problem])
    for problem, measured in _run(largest_first, setup, fits, deadline):
        if measured.was_disturbed and is_shared:
            shutil.rmtree(run_path(problem, setup), ignore_errors=True)
            disturbed.append(problem)
        else:
            yield measured.row
    yield from (alone.row for _, alone in _run(disturbed, setup, lambda _: False, deadline))


def _sizes(problems: Sequence[Problem], setup: Setup) -> tuple[dict[Problem, int], int]:
    files, clock = [problem.file for problem in problems], Clock(SIZING_TIMEOUT_S, lambda _: None)
    folders = sorted({file.parent for file in files})
    with open_workspace(folders[0], setup.host, clock, *folders) as workspace:
        worker = Worker(workspace)
        try:
            found: Footprints = worker.ask(MeasureFootprints(tuple(map(str, files))))
        except (WorkerFailed, OutOfTime) as error:
            raise CouldNotRun(f"cannot size the problems: {error}") from None
        finally:
            worker.close()
    return dict(zip(problems, found.largest_bytes, strict=True)), found.available_bytes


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
        return Measured(row, was_disturbed=True)
    finally:
        pipe.close()
        ended.process.join()
    if isinstance(answer, KerneloptError):
        raise answer
    return answer
