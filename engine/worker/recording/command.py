"""Records what a user's command launches and calls, and times its steps."""

import math
import tempfile
from pathlib import Path
from typing import TypeVar

from kernelopt.engine.core import codec
from kernelopt.engine.core.recording import Call, Recording, Rehearsal
from kernelopt.engine.core.types import Target
from kernelopt.engine.worker.errors import UserCodeError
from kernelopt.engine.worker.recording import store
from kernelopt.engine.worker.recording.models import GraphLaunch, Order, RecordedModel
from kernelopt.engine.worker.recording.process import CommandProcess

T = TypeVar("T")


def record(root: Path, command: str, seconds: float = math.inf) -> Recording:
    """Return what `command` launched and called. It is recorded once, whichever worker is asked."""
    folder = _find_folder(command)
    if not (done := folder / "done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        process = CommandProcess(root, Order("record", command), folder)
        process.finish(seconds, store.preload_helion)  # it takes seconds, and this process is idle
        failure = process.describe_failure()
        calls = tuple(_read_all(Call, folder, "*.call"))
        models = _choose_models(
            _read_all(RecordedModel, folder, "*.model"), has_kernels=bool(calls)
        )
        if process.was_stopped and not (calls or models or process.has_shown_enough):
            failure = (
                f"`{command}` was stopped after {seconds:.0f} s, in which it called no model and "
                f"launched no kernel. If it is only slow to start, give it a larger budget\n"
                f"{process.read_tail()}"
            ).strip()
        files = tuple(_read_all(str, folder, "*.file"))
        recording = Recording(calls, models, files, process.was_stopped, failure)
        if failure:
            return recording
        store.write_json(done, recording)
    return store.read_json(Recording, done)


def find_model(root: Path, target: Target) -> RecordedModel:
    command = target.commands[0]
    recording = record(root, command)
    if recording.failure:
        raise UserCodeError(recording.failure)
    for model in _read_all(RecordedModel, _find_folder(command), "*.model"):
        is_alike = bool(model.target.compile_hint) == bool(target.compile_hint)
        if model.target.name == target.name and model.cases and is_alike:
            return model
    verb = "calls" if target.compile_hint else "compiles"
    raise UserCodeError(f"`{command}` no longer {verb} {target.name}")


def read_launches(command: str) -> list[GraphLaunch]:
    """Return the launches of every compiled graph that ran in a recorded command."""
    graphs = _read_all(tuple[GraphLaunch, ...], _find_folder(command), "*.graph")
    return [launch for graph in graphs for launch in graph]


def rehearse(root: Path, target: Target, scratch: Path) -> Rehearsal:
    """Run the command as production would, until the steps of its model have been timed."""
    order = Order("time", target.commands[0], find_model(root, target))
    folder = Path(tempfile.mkdtemp(dir=scratch))
    process = CommandProcess(root, order, folder)
    process.finish(math.inf)
    if failure := process.describe_failure():
        raise UserCodeError(failure)
    return next(iter(_read_all(Rehearsal, folder, "*.rehearsal")), Rehearsal())


def _choose_models(found: list[RecordedModel], *, has_kernels: bool) -> tuple[Target, ...]:
    """Return the compiled models, those in training first, or else the slowest eager one."""
    found = sorted(found, key=lambda model: (not model.target.train, -model.eager_s))
    compiled = [model.target for model in found if not model.target.compile_hint]
    return tuple(compiled if compiled or has_kernels else (model.target for model in found[:1]))


def _find_folder(command: str) -> Path:
    return store.folder() / codec.digest(command)


def _read_all(kind: type[T], folder: Path, pattern: str) -> list[T]:
    files = sorted(folder.glob(pattern), key=lambda file: (file.stat().st_mtime_ns, file.name))
    return [store.read_json(kind, file) for file in files]
