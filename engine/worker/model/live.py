"""Makes a workload of the call at which a command was stopped, in the command's own process."""

import contextlib
import copy
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from kernelopt.engine.worker import compat
from kernelopt.engine.worker.errors import UserCodeError, blame_user
from kernelopt.engine.worker.model.cases import Case, may_count
from kernelopt.engine.worker.model.workload import Workload, refuse_unsupported
from kernelopt.engine.worker.recording import command, graphs
from kernelopt.engine.worker.recording.models import RecordedModel
from kernelopt.engine.worker.system import device
from kernelopt.engine.worker.system.tensors import named_leaves, named_state


@dataclass(frozen=True)
class StoppedCall:
    recorded: RecordedModel
    model: Callable[..., Any]  # what the command gave `torch.compile`, or its eager module
    keywords: dict[str, Any]  # what else it gave
    cases: list[Case]
    has_grad: bool
    seen_shapes: Mapping[Any, Any]  # by Dynamo, before the first case


class Function(nn.Module):
    """This stands for a function, with the modules and tensors that it uses as its own."""

    def __init__(self, function: Callable[..., Any], cases: list[Case]) -> None:
        super().__init__()
        self.forward, self._numbers = function, itertools.count()
        given = (getattr(function, "__self__", None), *cases[-1].args, cases[-1].kwargs)
        for index, (_, module) in enumerate(named_leaves("", given, nn.Module)):
            self.add_module(f"model{index or ''}", module)

    def hold(self, tensor: Tensor) -> None:
        name = f"tensor{next(self._numbers)}"
        if isinstance(tensor, nn.Parameter):
            self.register_parameter(name, tensor)
        else:
            self.register_buffer(name, tensor)


@dataclass(kw_only=True)
class LiveWorkload(Workload):
    """A live workload calls the command's own objects, in the modes of the command's own call."""

    stopped: StoppedCall
    model: Callable[..., Any]  # the module, or the function that it stands for
    gradients: list[tuple[Tensor, Tensor | None]] = field(default_factory=list)  # a call sets these

    @property
    def options(self) -> dict[str, Any]:
        keywords = self.stopped.keywords
        ambient = (
            {"triton.cudagraphs": True} if compat.get_inductor_config().triton.cudagraphs else {}
        )
        mode = compat.list_mode_options(keywords.get("mode") or "default")
        return {**ambient, **mode, **(keywords.get("options") or {})}

    def _compile_copy(self, compile_one: Callable[..., Any]) -> Callable[..., Any]:
        compat.get_seen_shapes().update(copy.deepcopy(self.stopped.seen_shapes))
        return compile_one(self.model)  # type: ignore[no-any-return]

    def _is_loss(self, name: str) -> bool:
        return name.removeprefix(".returned") in self.stopped.recorded.losses

    @contextlib.contextmanager
    def _enter_modes(self) -> Iterator[None]:
        for weight, gradient in self.gradients:
            weight.grad = gradient
        # A function may run a backward pass of its own.
        has_grad = torch.is_grad_enabled() if self.target.train else self.stopped.has_grad
        with torch.set_grad_enabled(has_grad), super()._enter_modes():
            yield

    def call_with(self, convert: Callable[[Tensor], Tensor], work: Callable[..., Any]) -> Any:
        """Swap the tensors' contents, since a closure or an optimizer may hold them too."""
        held = [(tensor, tensor.data) for tensor in named_state(self.module).values()]
        try:
            for tensor, _ in held:
                tensor.data = convert(tensor)
            return work(None)
        finally:
            for tensor, data in held:
                tensor.data = data

    @contextlib.contextmanager
    def proving(self) -> Iterator[None]:
        ran: dict[graphs.Graph, None] = {}
        graphs.watch(ran.setdefault)
        yield
        line = self.target.commands[0]
        difference = not self.target.compile_hint and graphs.find_difference(
            searched=graphs.list_launches(ran),
            anywhere=command.read_launches(line),
            in_the_call=self.stopped.recorded.launches,
        )
        if difference:
            raise UserCodeError(
                "it compiles to other kernels than it did in the first run of "
                f"`{line}`, so it was not searched: {difference}. The command has to make the same "
                "calls in each run, and the model has to do the same when a call is repeated"
            )


def load(root: Path, stopped: StoppedCall) -> LiveWorkload:
    model = stopped.model
    if isinstance(model, DistributedDataParallel):
        # Dynamo still cuts the graph at DDP's buckets, but no call waits for another rank.
        compat.enter_ddp_forward(model)
        model = model.module
    module = model if isinstance(model, nn.Module) else Function(model, stopped.cases)
    file, target = sys.modules["__main__"], stopped.recorded.target
    loaded = LiveWorkload(root, target, file, module, stopped.cases, stopped=stopped, model=model)
    with blame_user(root):
        loaded.initialize_lazy(module)
        refuse_unsupported(loaded)
        is_method = isinstance(getattr(model, "__self__", None), nn.Module)
        if isinstance(module, Function) and not is_method:
            _hold_used_tensors(loaded, module)
            refuse_unsupported(loaded)
    return loaded


def _hold_used_tensors(loaded: LiveWorkload, function: Function) -> None:
    """Find the tensors that a function reaches through closures and globals, by tracing it once."""
    gradients = WeakIdKeyDictionary()
    counters: list[tuple[weakref.ref[Tensor], Tensor]] = []

    def backend(graph: torch.fx.GraphModule, _: object) -> Callable[..., Any]:
        # Tensors at fixed addresses, such as an optimizer's, are attributes and not inputs.
        names = [str(node.target) for node in graph.graph.find_nodes(op="get_attr")]

        def run(*inputs: Any) -> Any:
            for tensor in (*inputs, *(operator.attrgetter(name)(graph) for name in names)):
                if isinstance(tensor, Tensor) and tensor.is_leaf and tensor not in gradients:
                    gradients[tensor] = tensor.grad
                    counters.extend([(weakref.ref(tensor), tensor.clone())] * may_count(tensor))
            return graph(*inputs)

        return run

    with loaded._enter_modes():
        case = loaded.cases[-1].snapshot()
        torch.compile(loaded.model, backend=backend)(*case.args, **case.kwargs)
    del case  # what is still alive now outlives a call
    for reference, first in counters:
        if (counter := reference()) is not None and not torch.equal(counter, first):
            counter.data.copy_(first)
    used = [*gradients.items()]
    loaded.gradients = [(tensor, before) for tensor, before in used if tensor.grad is not before]
    known = {*named_state(function).values()}
    for tensor in dict.fromkeys(each for pair in used for each in pair if each is not None):
        if tensor not in known and tensor.device == device.current():
            function.hold(tensor)
