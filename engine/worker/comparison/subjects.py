"""Loads a model or a hand-written kernel as something that can be called again and again."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kernelopt.engine.core.comparison_protocol import CompileEvent
from kernelopt.engine.core.recording import Call
from kernelopt.engine.core.types import Target
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.comparison.events import CompileLog
from kernelopt.engine.worker.handwritten.replay import CallReplay, RecordedCall
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.model import workload
from kernelopt.engine.worker.system.tensors import named_leaves
from kernelopt.runtime.namesakes import activate_hidden


class Subject(ABC):
    """A subject's call runs each of its cases once."""

    root: Path
    inputs: str
    integers: dict[str, int]
    options: dict[str, Any]  # Inductor's
    events: Sequence[CompileEvent] = ()

    @abstractmethod
    def prepare(self) -> None:
        """Undo what the last call left behind."""

    @abstractmethod
    def call(self) -> None: ...

    def make_visible_call(self) -> Callable[[], None]:
        """Return a call that makes the same launches, but replays no CUDA graph."""
        return self.call


class Model(Subject):
    def __init__(self, root: Path, target: Target, recompile_limit: int) -> None:
        config = compat.get_dynamo_config()
        # Past the user's limit a function runs eagerly. A command has used up one share itself.
        with config.patch(recompile_limit=recompile_limit * (2 if target.commands else 1)):
            self._loaded = loaded = workload.load(root, target)
            limit = config.recompile_limit  # a factory's files may have set another
        config.recompile_limit = max(config.recompile_limit, 2 * limit)  # room for another copy
        list(activate_hidden())  # as the first compile would
        self.root, self.options = loaded.root, loaded.options
        log = CompileLog(self.root)
        with config.patch(recompile_limit=limit):
            # A command that does not compile its model is compared as it runs.
            self._model = loaded.warm_up_eager() if target.compile_hint else loaded.compile()
            for _ in range(limit):
                known = len(log.events)
                self.call()
                if len(log.events) == known:
                    break
        self.events = tuple(log.events)
        self.inputs = "; ".join(map(str, loaded.cases)) + ", in training" * target.train
        arguments = [(case.args, case.kwargs) for case in loaded.cases]
        self.integers = {name: int(value) for name, value in named_leaves("", arguments, int)}

    def prepare(self) -> None:
        self._loaded.state.prepare(self._loaded.cases[0])

    def call(self) -> None:
        self._loaded.call_all(self._model)

    def make_visible_call(self) -> Callable[[], None]:
        if not self.options.get("triton.cudagraphs") or self._loaded.target.compile_hint:
            return self.call
        return self.compile_with({"triton.cudagraphs": False})

    def compile_with(self, options: dict[str, Any]) -> Callable[[], None]:
        """Return a call of a copy that has these Inductor options too."""
        with compat.get_inductor_config().patch(options):  # Dynamo reads `freezing` there
            return functools.partial(self._loaded.call_all, self._loaded.compile(options))


class Arms:
    """These are a model and another compile of it, in the form that gate 4 times."""

    case, inputs = "all cases", ()

    def __init__(self, model: Model, options: dict[str, Any]) -> None:
        self._baseline, self._candidate = model.call, model.compile_with(options)
        self.mark_changed = model.prepare

    def draw(self, *_: object) -> None:
        """Keep the model's own inputs."""

    def call(self, arm: str) -> None:
        (self._candidate if arm == "candidate" else self._baseline)()


class Kernel(Subject):
    """This replays the recorded calls of the functions that launch a kernel."""

    def __init__(self, root: Path, target: Target, calls: Sequence[Call], folder: Path) -> None:
        self.root, self.options = root, {}
        self._replays = [CallReplay(RecordedCall(root, it, target.kind, folder)) for it in calls]
        for replay in self._replays:
            replay.arms["baseline"] = replay.arms["candidate"] = replay.source.load(None)
            replay.warm_up()
        self.inputs = "; ".join(call.arguments for call in calls)
        arguments = [(it.arguments.args, it.arguments.kwargs) for it in self._replays]
        self.integers = {name: int(value) for name, value in named_leaves("", arguments, int)}

    def prepare(self) -> None:
        for replay in self._replays:
            replay.draw(draw.RECORDED, 0)

    def call(self) -> None:
        for replay in self._replays:
            replay.call("baseline")
