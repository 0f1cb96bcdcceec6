"""A user's model with its inputs, built and called as they would."""

import copy
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from kernelopt.engine.types import Target
from kernelopt.engine.worker import device
from kernelopt.engine.worker.errors import TooLarge, UserCodeError, blaming
from kernelopt.engine.worker.sources import import_file

LARGEST_CPU_INPUT_BYTES = 1 << 30
DEEPEST_NESTING = 6


@dataclass(frozen=True)
class Case:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> dict[str, Tensor]:
        return dict(named_tensors("input", self.args)) | dict(named_tensors("input", self.kwargs))

    def map(self, change: Callable[[Any], Any], kind: type = Tensor) -> "Case":
        return Case(*_mapped((self.args, self.kwargs), kind, change))

    def __str__(self) -> str:
        shapes = [f"{dtype_name(t.dtype)}{list(t.shape)}" for t in self.tensors().values()]
        return ", ".join(shapes) or "no tensors"


@dataclass
class Workload:
    root: Path
    target: Target
    file: ModuleType
    module: nn.Module
    cases: list[Case]

    @property
    def description(self) -> str:
        origin = f"{self.target.factory or 'get_inputs'}() in {self.target.path}"
        if self.target.commands:
            origin = f"recorded from `{self.target.commands[0]}`"
        mode = "forward and backward" if self.target.train else "eval mode, no gradients"
        if len(self.cases) > 1:
            mode += "; one compiled model called on these in turn"
        return f"{origin}: {'; '.join(map(str, self.cases))} ({mode})"

    @property
    def module_path(self) -> str:
        """The repo's file that defines the model, or the factory's if a library does."""
        file = Path(getattr(inspect.getmodule(type(self.module)), "__file__", None) or "/")
        is_ours = file.is_relative_to(self.root) and "site-packages" not in file.parts
        if is_ours and not self.target.commands:
            return file.relative_to(self.root).as_posix()
        return self.target.path

    @property
    def options(self) -> dict[str, Any]:
        """The Inductor options that the user's `torch.compile` call stands for."""
        keywords = self.target.compile
        mode = torch._inductor.list_mode_options(keywords.get("mode") or "default")
        return {**mode, **(keywords.get("options") or {})}

    def compile(self, extra_options: Mapping[str, Any] | None = None) -> Callable[..., Any]:
        """A compiled copy that shares no Dynamo cache entry with any other, warmed up."""
        from torch._dynamo.pgo import reset_code_state

        options = {**self.options, **(extra_options or {})}
        dynamic = self.target.compile.get("dynamic")
        with blaming(self.root):
            inductor = torch._TorchCompileInductorWrapper(None, options, dynamic)
        reset_code_state()  # or an earlier copy's shapes would make this one dynamic
        compiled: Callable[..., Any] = torch.compile(
            self.module,
            backend=lambda graph, inputs: inductor(graph, inputs),
            dynamic=dynamic,
            fullgraph=bool(self.target.compile.get("fullgraph")),
        )
        # Twice: a later case, or a table that the first call filled, can cause a recompile.
        for case in self.cases * 2:
            self._first_call(compiled, case)
        return compiled

    def _first_call(self, compiled: Callable[..., Any], case: Case) -> None:
        try:
            self.call(compiled, case)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            with blaming(self.root):  # the model's own fault, if it raises uncompiled too
                self.call(self.module, case)
            raise

    def call(
        self, model: Callable[..., Any], case: Case, weights: Mapping[str, Tensor] | None = None
    ) -> Any:
        """What the model returns; in training, that and the gradients by name."""
        with torch.set_grad_enabled(self.target.train):
            result = model(*case.args, **case.kwargs)
        if not self.target.train:
            return result
        weights = dict(self.module.named_parameters()) if weights is None else weights
        leaves = {name: t for name, t in {**weights, **case.tensors()}.items() if t.requires_grad}
        outputs = [tensor for _, tensor in named_tensors("", result) if tensor.requires_grad]
        if not outputs:
            raise UserCodeError("training was asked for, but no output has a gradient")
        cotangents = [_cotangent(output.shape, output.dtype) for output in outputs]
        gradients = torch.autograd.grad(outputs, [*leaves.values()], cotangents, allow_unused=True)
        return {"forward": result, "gradient": dict(zip(leaves, gradients, strict=True))}


@functools.lru_cache(maxsize=32)
def _cotangent(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """The same values in every dtype."""
    generator = torch.Generator(device.current()).manual_seed(0)
    values = torch.randn(shape, generator=generator, device=device.current(), dtype=torch.float32)
    return values.bfloat16().half().to(dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_leaves(name: str, value: Any, kind: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, kind):
        yield name, value
    elif depth < DEEPEST_NESTING:
        for suffix, item in _children(value):
            yield from named_leaves(name + suffix, item, kind, depth + 1)


def named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    return named_leaves(name, value, Tensor)


def _mapped(value: Any, kind: type, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Reaches all that `named_leaves` does: pytree stops at dataclasses and other objects."""

    def leaf(item: Any) -> Any:
        if isinstance(item, kind):
            return change(item)
        if isinstance(item, Tensor) or not any(named_leaves("", item, kind, depth)):
            return item
        item = copy.copy(item)
        for suffix, child in _children(item):
            assign = operator.setitem if isinstance(item, Mapping) else object.__setattr__
            assign(item, suffix[1:], _mapped(child, kind, change, depth + 1))
        return item

    return tree_map(leaf, value)


def _children(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return [(f".{key}", item) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value):
        return [(f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value)]
    return (
        []
        if callable(value) or isinstance(value, Tensor)
        else _children(getattr(value, "__dict__", {}))
    )


def load(root: Path, target: Target) -> Workload:
    with blaming(root):
        if target.commands:
            return _recorded(root, target)
        file = import_file(root / target.path, root)
        if not device.has_gpu():
            _refuse_large(file, target)
        module, cases = on_device(lambda: _build(file, target))
        if hasattr(module, "_orig_mod") or module._compiled_call_impl:
            raise UserCodeError(
                f"{target.name} gives a compiled module: return it uncompiled, and put "
                "torch.compile's arguments under `compile:` in .github/kernelopt.yml"
            )
        module.to(device.current()).train(target.train)
        moved = functools.cache(_to_device)  # the same tensor passed twice stays the same
        return Workload(root, target, file, module, [case.map(moved) for case in cases])


def _recorded(root: Path, target: Target) -> Workload:
    from kernelopt.engine.worker.kernels import compiled  # which builds on this module

    file, module, cases = compiled.load(root, target, device.current().type)
    return Workload(root, target, file, module, [Case(*case) for case in cases])


def on_device(build: Callable[[], Any]) -> Any:
    """Large inputs are made far faster on the GPU, but not all code can be told to."""
    try:
        torch.manual_seed(0)
        with device.current():
            return build()
    except (RuntimeError, TypeError):
        torch.manual_seed(0)
        return build()


def attribute(file: ModuleType, name: str, advice: str = "") -> Any:
    if not hasattr(file, name):
        raise UserCodeError(f"{Path(file.__file__ or '').name} does not define {name}{advice}")
    return getattr(file, name)


def _to_device(tensor: Tensor) -> Tensor:
    if tensor.device == device.current():
        return tensor
    return tensor.detach().to(device.current()).requires_grad_(tensor.requires_grad)


def _build(file: ModuleType, target: Target) -> tuple[nn.Module, list[Case]]:
    if target.factory is None:
        advice = ": give FILE:FACTORY, or define Model, get_inputs and get_init_inputs"
        model, inputs, init = (
            attribute(file, name, advice) for name in ("Model", "get_inputs", "get_init_inputs")
        )
        return model(*init()), [Case(tuple(inputs()), {})]
    match attribute(file, target.factory)():
        case (nn.Module() as module, list(cases)) if _are_cases(cases):
            return module, [_case(inputs) for inputs in cases]
        case (nn.Module() as module, inputs):
            return module, [_case(inputs)]
    raise UserCodeError(f"{target.factory}() in {target.path} must return (module, inputs)")


def _are_cases(items: Sequence[Any]) -> bool:
    return bool(items) and all(isinstance(item, (tuple, list, dict)) for item in items)


def _case(inputs: Any) -> Case:
    if isinstance(inputs, Mapping):
        return Case((), dict(inputs))
    return Case(tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), {})


def _refuse_large(file: ModuleType, target: Target) -> None:
    """Only `get_inputs` is tried without memory: a factory may cache what it builds."""
    if target.factory or not hasattr(file, "get_inputs"):
        return
    try:
        with torch.device("meta"):
            size = sum(tensor.nbytes for _, tensor in named_tensors("", file.get_inputs()))
    except (RuntimeError, TypeError, NotImplementedError):
        return
    if size > LARGEST_CPU_INPUT_BYTES:
        raise TooLarge(f"its inputs take {size / 2**30:.1f} GiB, and the limit on a CPU is 1 GiB")
