"""Notes a command's models and their distinct calls, and when it has stopped doing anything new."""

import functools
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from kernelopt.engine.core import codec
from kernelopt.engine.worker.recorder.lock import is_first_rank
from kernelopt.engine.worker.recorder.models import ModelCall
from kernelopt.engine.worker.recording import graphs, store
from kernelopt.engine.worker.recording.graphs import Graph
from kernelopt.engine.worker.recording.models import RecordedModel
from kernelopt.engine.worker.recording.process import ENOUGH
from kernelopt.engine.worker.system import device
from kernelopt.engine.worker.system.tensors import named_leaves, named_tensors

MAX_MODELS = 16  # compiled ones, and as many eager ones again
MAX_CASES = 8
STEADY_S = 20.0
STEADY_REPEATS = 3


class Steadiness:
    """A command is steady once it has only repeated itself for a while. It is then stopped."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.has_trained = self._has_optimizer = False
        self.note_news()
        stock = torch.optim.Optimizer.__init__

        @functools.wraps(stock)
        def note_optimizer(*args: Any, **kwargs: Any) -> None:
            self._has_optimizer = True
            stock(*args, **kwargs)

        torch.optim.Optimizer.__init__ = note_optimizer  # type: ignore[method-assign]
        register_optimizer_step_post_hook(self._note_step)

    def note_news(self) -> None:
        self._since, self._repeats = time.monotonic(), 0

    def note_repeat(self) -> None:
        self._repeats += 1
        is_quiet = self._repeats >= STEADY_REPEATS and time.monotonic() > self._since + STEADY_S
        # A training script may begin with a long evaluation.
        if is_quiet and (self.has_trained or not self._has_optimizer) and is_first_rank():
            (self._folder / ENOUGH).touch()

    def _note_step(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.has_trained = True
            self.note_repeat()


@dataclass
class _Model:
    recorded: RecordedModel
    cases: dict[tuple[str, str], int] = field(default_factory=dict)  # by tensors and other values


class Survey:
    """A survey handles the calls of a command's models in its first run."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.steadiness = folder, Steadiness(folder)
        self._models: dict[bool, dict[str, _Model]] = {False: {}, True: {}}  # by whether eager
        self._graphs: set[Graph] = set()
        self._running: list[Graph] = []  # in the present call
        self._watches_graphs = False

    def handle(self, call: ModelCall) -> Any:
        target, is_eager = call.target, bool(call.target.compile_hint)
        models = self._models[is_eager]
        if not is_first_rank() or (target.name not in models and len(models) >= MAX_MODELS):
            return call.run()
        model = models.setdefault(target.name, _Model(RecordedModel(target)))
        if not is_eager and not self._watches_graphs:
            self._watches_graphs = True
            graphs.watch(self._note_graph)
        tensors, values = _describe_arguments(call)
        known, self._running = len(self._graphs), []
        result = self._time(model, call) if is_eager else call.run()
        # Other values make another case only if they made Dynamo compile again.
        is_new = len(self._graphs) > known or all(tensors != other for other, _ in model.cases)
        if is_new and ((tensors, values) in model.cases or len(model.cases) < MAX_CASES):
            model.cases[tensors, values] = call.number
            launches = graphs.list_launches(self._running)
            self._save(model, cases=tuple(sorted(model.cases.values())), launches=launches)
            self.steadiness.note_news()
        else:
            self.steadiness.note_repeat()
        if not model.recorded.losses:
            self._watch_backward(model, result)
        return result

    def _time(self, model: _Model, call: ModelCall) -> Any:
        device.synchronize()
        started = time.monotonic()
        result = call.run()
        device.synchronize()
        self._save(model, eager_s=model.recorded.eager_s + time.monotonic() - started)
        return result

    def _watch_backward(self, model: _Model, result: Any) -> None:
        """Take the model to be in training only once a gradient has reached one of its outputs."""

        def note(name: str, gradient: Tensor | None) -> None:
            if gradient is not None and name not in (recorded := model.recorded).losses:
                self.steadiness.has_trained = True
                target = replace(recorded.target, train=True)
                self._save(model, target=target, losses=(*recorded.losses, name))

        for name, output in named_tensors("", result):
            if output.grad_fn:
                output.register_hook(functools.partial(note, name))

    def _note_graph(self, graph: Graph) -> None:
        if graph not in self._running:
            self._running.append(graph)
        if graph not in self._graphs:
            self._graphs.add(graph)
            store.write_json(self._folder / f"{codec.digest(graph.source)}.graph", graph.launches)
            self.steadiness.note_news()

    def _save(self, model: _Model, **changes: Any) -> None:
        model.recorded = recorded = replace(model.recorded, **changes)
        key = codec.digest([recorded.target.name, bool(recorded.target.compile_hint)])
        store.write_json(self._folder / f"{key}.model", recorded)


def _describe_arguments(call: ModelCall) -> tuple[str, str]:
    given = (*call.arguments.args, call.arguments.kwargs)
    tensors = [
        (
            name,
            it.dtype,
            it.layout == torch.strided and not it.is_nested and (it.shape, it.stride()),
        )
        for name, it in named_tensors("", given)
    ]
    return repr(tensors), repr([*named_leaves("", given, (int, float, str))])
