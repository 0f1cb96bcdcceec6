"""Builds a user's model and its inputs, and compiles and calls it as they would."""

import contextlib
import difflib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import Target
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.errors import NeedsCommand, TooLarge, UserCodeError, blame_user
from kernelopt.engine.worker.measure.inputs import gradients
from kernelopt.engine.worker.model.blocks import compile_blocks, uncompile_blocks
from kernelopt.engine.worker.model.cases import Case, State
from kernelopt.engine.worker.system import device, frames, sources
from kernelopt.engine.worker.system.tensors import named_state, named_tensors

MAX_CPU_INPUT_BYTES = 1 << 30
PARALLEL_WRAPPERS = ("DataParallel", "DistributedDataParallel", "FullyShardedDataParallel")


@dataclass
class Workload:
    """A workload is a target's model with its cases, loaded on this worker's device."""

    root: Path
    target: Target
    file: ModuleType
    module: nn.Module
    cases: list[Case]
    blocks: list[nn.Module] = field(default_factory=list)  # if only these are compiled
    compiled: Callable[..., Any] | None = None  # the latest copy

    @functools.cached_property
    def state(self) -> State:
        return State(self.module)

    @property
    def description(self) -> str:
        origin = f"{self.target.factory or 'get_inputs'}() in {self.target.path}"
        mode = "forward and backward" if self.target.train else "eval mode, no gradients"
        if self.target.commands:
            origin = f"recorded from `{self.target.commands[0]}`"
            mode = mode if self.target.train else "no backward pass follows"
        if self.target.autocast:
            mode += f"; under autocast to {self.target.autocast}"
        if self.blocks:
            mode += f"; compiled in {len(self.blocks)} blocks"
        if len(self.cases) > 1:
            mode += "; one compiled model called on these in turn"
        return f"{origin}: {'; '.join(map(str, self.cases))} ({mode})"

    @property
    def module_path(self) -> str:
        """This is the file that the config names, or else the model's own, or the factory's."""
        file = getattr(inspect.getmodule(type(self.module)), "__file__", None) or "/"
        path = None if self.target.commands else frames.locate(self.root, file)
        return self.target.activate_in or path or self.target.path

    @property
    def options(self) -> dict[str, Any]:
        """These are the Inductor options that the user's `torch.compile` call stands for."""
        keywords = self.target.compile
        mode = compat.list_mode_options(keywords.get("mode") or "default")
        return {**mode, **(keywords.get("options") or {})}

    def compile(self, extra_options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
        """Return a compiled, warmed-up copy that shares no Dynamo cache entry with any other."""
        options = {**self.options, **(extra_options or {})}
        dynamic = self.target.compile.get("dynamic")
        with blame_user(self.root):
            inductor = compat.make_inductor_backend(None, options, dynamic)
        compat.forget_seen_shapes()  # or an earlier copy's shapes would make this one dynamic
        compile_one = functools.partial(
            torch.compile,
            backend=lambda graph, inputs: inductor(graph, inputs),
            dynamic=dynamic,
            fullgraph=bool(self.target.compile.get("fullgraph")),
        )
        compiled = self._compile_copy(compile_one)
        self._warm_up(functools.partial(self._first_call, compiled))
        self.compiled = compiled
        return compiled

    def _compile_copy(self, compile_one: Callable[..., Any]) -> Callable[..., Any]:
        if self.blocks:
            return compile_blocks(compile_one, self.module, self.blocks)
        return compile_one(self.module)  # type: ignore[no-any-return]

    def proving(self) -> contextlib.AbstractContextManager[None]:
        """Require that the graphs which run in the block are the user's own. A factory's are."""
        return contextlib.nullcontext()

    def _warm_up(self, call: Callable[[Case], None]) -> None:
        """Call twice: a later case, or a table that the first call filled, can recompile."""
        self.cases[:] = [self.state.learn(case, call) for case in self.cases]
        shapes = self.state.shapes()
        for case in self.cases:
            call(case)
        for name, shape in self.state.shapes().items():
            if shapes.get(name, shape) != shape:
                raise UserCodeError(
                    f"the model's {name} changes shape with every call, so no two calls are alike: "
                    "pass such a cache as an input, or give it a fixed size"
                )

    def eager(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model with nothing compiled, not even its blocks."""
        with torch.compiler.set_stance("force_eager"):
            return self.module(*args, **kwargs)

    def warm_up_eager(self) -> Callable[..., Any]:
        """Return the module itself, warmed up as a compiled copy is."""
        self._warm_up(functools.partial(self._first_call, self.module))
        return self.module

    def _first_call(self, compiled: Callable[..., Any], case: Case) -> None:
        try:
            self.call(compiled, case)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            with blame_user(self.root):  # the model's own fault, if it raises uncompiled too
                self.call(self.eager, case)
            raise

    def call(
        self,
        model: Callable[..., Any],
        case: Case,
        weights: Mapping[str, Tensor] | None = None,
        upstream: gradients.Source | None = gradients.cached,  # None: no backward pass
    ) -> Any:
        """Return the model's result or, in training, that and the gradients by name."""
        fresh = self.state.fresh(case)
        with torch.set_grad_enabled(self.target.train), self._enter_modes():
            result = model(*fresh.args, **fresh.kwargs)
        if fresh is not case:
            result = {"returned": result, "arguments": (fresh.args, fresh.kwargs)}
        if not self.target.train:
            return result
        if upstream is None:
            return {"forward": result}
        weights = dict(self.module.named_parameters()) if weights is None else weights
        leaves = {name: t for name, t in {**weights, **case.tensors()}.items() if t.requires_grad}
        named = named_tensors("", result)
        outputs = [tensor for name, tensor in named if tensor.requires_grad and self._is_loss(name)]
        if not outputs:
            raise UserCodeError("training was asked for, but no output has a gradient")
        gradient = upstream(outputs)
        found = torch.autograd.grad(outputs, [*leaves.values()], gradient, allow_unused=True)
        return {"forward": result, "gradient": dict(zip(leaves, found, strict=True))}

    def _is_loss(self, name: str) -> bool:
        """Tell whether the backward pass starts from this output, if it has a gradient."""
        return True

    def call_with(self, convert: Callable[[Tensor], Tensor], work: Callable[..., Any]) -> Any:
        """Return `work(weights)`, during which the module has converted weights and buffers."""
        weights = {name: convert(weight) for name, weight in self.module.named_parameters()}
        state = weights | {name: convert(buffer) for name, buffer in self.module.named_buffers()}
        # The backward pass of a checkpointed block reads the module's weights again.
        held = {f"module.{name}": tensor for name, tensor in state.items()}
        return torch.func.functional_call(_Borrower(self.module, lambda: work(weights)), held)

    def call_all(self, model: Callable[..., Any]) -> None:
        for case in self.cases:
            self.call(model, case)

    def forward(self, model: Callable[..., Any], case: Case) -> None:
        """Run the forward pass alone, without gradients."""
        fresh = self.state.fresh(case)
        with torch.no_grad(), self._enter_modes():
            model(*fresh.args, **fresh.kwargs)

    def initialize_lazy(self, module: nn.Module) -> None:
        """Call a lazy module once, since its weights cannot be read until then."""
        held = (*module.parameters(), *module.buffers())
        if not any(map(nn.parameter.is_lazy, held)):
            return
        torch.manual_seed(0)
        with torch.no_grad(), self._enter_modes():
            case = self.cases[0].map(torch.clone)
            module(*case.args, **case.kwargs)
        for unused in filter(nn.parameter.is_lazy, held):
            unused.materialize((0,))

    def _enter_modes(self) -> contextlib.AbstractContextManager[Any]:
        if not self.target.autocast:
            return contextlib.nullcontext()
        return torch.autocast(device.current().type, getattr(torch, self.target.autocast))


class _Borrower(nn.Module):
    """This lets `functional_call` lend a module other weights for the whole of some work."""

    def __init__(self, module: nn.Module, work: Callable[[], Any]) -> None:
        super().__init__()
        self.module, self.forward = module, work


# In a command's own process, this loads the model at which it was stopped, by checkout and name.
STOPPED_COMMANDS: dict[tuple[Path, str], Callable[[], Workload]] = {}


def load(root: Path, target: Target) -> Workload:
    if target.commands:
        if (root, target.name) not in STOPPED_COMMANDS:
            raise NeedsCommand(root, target)
        return STOPPED_COMMANDS[root, target.name]()
    with blame_user(root):
        file = sources.import_file(root / target.path, root)
        if not device.has_gpu():
            _refuse_large(file, target)
        module, cases = build_on_device(lambda: _build(file, target))
        if target.activate_in:
            _import_activator(root, target.activate_in)
        if hasattr(module, compat.ORIGINAL_MODULE) or getattr(module, compat.COMPILED_CALL):
            raise UserCodeError(
                f"{target.name} gives a compiled module: return it uncompiled, and put "
                "torch.compile's arguments under `compile:` in .github/kernelopt.yml"
            )
        frozen = [*_find_frozen(module)]
        module.to(device.current()).train(target.train)
        for part in frozen:
            part.eval()
        moved = functools.cache(_to_device)  # the same tensor passed twice stays the same
        loaded = Workload(root, target, file, module, [case.map(moved) for case in cases])
        loaded.initialize_lazy(module)
        refuse_unsupported(loaded)
        loaded.blocks = uncompile_blocks(module, loaded.options)
        return loaded


def _import_activator(root: Path, path: str) -> None:
    """Import the file that activates the replacements, as production does, unless it is loaded."""
    if not (root / path).is_file():
        raise UserCodeError(f"`activate-in` names {path}, which does not exist")
    modules = filter(inspect.ismodule, list(sys.modules.values()))
    if all(vars(module).get("__file__") != str(root / path) for module in modules):
        sources.import_file(root / path, root)


def _find_frozen(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the parts that were put in eval mode on purpose, within a module in training.

    A whole model that is in eval mode and has weights to train was only loaded that way.
    """
    for child in module.children() if module.training else ():
        is_whole = any(True for _ in child.children())
        if child.training:
            yield from _find_frozen(child)
        elif not is_whole or not any(weight.requires_grad for weight in child.parameters()):
            yield child


def refuse_unsupported(workload: Workload) -> None:
    name, module = workload.target.name, workload.module
    for each in module.modules():
        if (wrapper := type(each).__name__) in PARALLEL_WRAPPERS:
            raise UserCodeError(
                f"{name} gives a {wrapper}: return the module inside it. Replacements are made "
                "on one GPU, and load in every rank"
            )
    inputs = (pair for case in workload.cases for pair in case.tensors().items())
    for label, tensor in (*named_state(module).items(), *inputs):
        is_subclass = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if is_subclass or tensor.is_nested or tensor.layout != torch.strided:
            kind = type(tensor).__name__ if is_subclass else "sparse or nested tensor"
            raise UserCodeError(f"{label} of {name} is a {kind}: only dense tensors can be checked")


def build_on_device(build: Callable[[], Any]) -> Any:
    """Build on the GPU, which is far faster for large inputs, or on the CPU if the code must."""
    with ignoring("building on the default device", RuntimeError, TypeError):
        torch.manual_seed(0)
        with device.current():
            return build()
    torch.manual_seed(0)
    return build()


def get_attribute(file: ModuleType, name: str, advice: str = "") -> Any:
    if not hasattr(file, name):
        if not advice and (nearest := difflib.get_close_matches(name, dir(file), n=1)):
            advice = f"; the nearest is {nearest[0]}"
        raise UserCodeError(f"{Path(file.__file__ or '').name} does not define {name}{advice}")
    return getattr(file, name)


def _to_device(tensor: Tensor) -> Tensor:
    if tensor.device == device.current():
        return tensor
    return tensor.detach().to(device.current()).requires_grad_(tensor.requires_grad)


def _build(file: ModuleType, target: Target) -> tuple[nn.Module, list[Case]]:
    if target.factory is None:
        advice = (
            ": give FILE:FACTORY, or define Model, get_inputs and get_init_inputs. "
            f"For a script, run kernelopt optimize -- python {target.path}"
        )
        names = ("Model", "get_inputs", "get_init_inputs")
        model, inputs, init = (get_attribute(file, name, advice) for name in names)
        return model(*init()), [Case(tuple(inputs()), {})]
    match built := get_attribute(file, target.factory)():
        case (nn.Module() as module, list(cases)) if _are_cases(cases):
            return module, [_make_case(inputs) for inputs in cases]
        case (nn.Module() as module, inputs):
            return module, [_make_case(inputs)]
    got = type(built).__name__
    if isinstance(built, tuple):
        got = f"({', '.join(type(part).__name__ for part in built)})"
    raise UserCodeError(
        f"{target.factory}() in {target.path} must return (module, inputs), not {got}"
    )


def _are_cases(items: Sequence[Any]) -> bool:
    return bool(items) and all(isinstance(item, (tuple, list, dict)) for item in items)


def _make_case(inputs: Any) -> Case:
    if isinstance(inputs, Mapping):
        return Case((), dict(inputs))
    return Case(tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), {})


def _refuse_large(file: ModuleType, target: Target) -> None:
    """Raise `TooLarge` for huge inputs. A factory is not tried: it may cache what it builds."""
    if target.factory or not hasattr(file, "get_inputs"):
        return
    size = 0
    with ignoring("sizing the inputs", RuntimeError, TypeError), torch.device("meta"):
        size = sum(tensor.nbytes for _, tensor in named_tensors("", file.get_inputs()))
    if size > MAX_CPU_INPUT_BYTES:
        raise TooLarge(f"its inputs take {size / 2**30:.1f} GiB, and the limit on a CPU is 1 GiB")
