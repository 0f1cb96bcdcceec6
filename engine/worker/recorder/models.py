"""Sees each call of a command's models: those under `torch.compile`, or else its outer modules."""

import contextlib
import functools
import inspect
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from kernelopt.engine.core import codec
from kernelopt.engine.core.types import Target
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.recorder import lock
from kernelopt.engine.worker.recording.arguments import Arguments
from kernelopt.engine.worker.system import device, frames
from kernelopt.engine.worker.system.tensors import dtype_name

KEYWORDS = ("mode", "dynamic", "fullgraph", "options")
AUTOCAST_TYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class ModelCall:
    target: Target
    number: int  # among the target's calls
    model: Callable[..., Any]  # uncompiled
    keywords: dict[str, Any]  # of `torch.compile`
    arguments: Arguments
    run: Callable[[], Any]  # makes the call as the command would


Handler = Callable[[ModelCall], Any]  # must return the call's result


@dataclass
class _Callee:
    """This holds a model's target in each mode that it was called in. Naming one is slow."""

    keywords: dict[str, Any] | None  # None: it is not compiled
    targets: dict[object, Target | None] = field(default_factory=dict)


class ModelWatcher:
    """This wraps `torch.compile` to see each call. The command still gets the real compiler."""

    def __init__(self, root: Path, command: str, handle: Handler, *, watches_eager: bool) -> None:
        self._root, self._command, self._handle = root, command, handle
        self._counts: Counter[tuple[str, bool]] = Counter()
        self._modules = WeakIdKeyDictionary()
        self.is_in_compiled_call, self._watches_eager = False, watches_eager
        self._stock_compile = torch.compile
        torch.compile = functools.wraps(self._stock_compile)(lambda *a, **k: self._compile(*a, **k))
        self._patch_modules(watches_eager)

    def stop_watching_eager(self) -> None:
        self._watches_eager = False
        self._patch_modules(False)

    def stop(self) -> None:
        self.stop_watching_eager()
        self.is_in_compiled_call = True  # every watched call now passes straight through
        torch.compile = self._stock_compile

    def _patch_modules(self, is_on: bool) -> None:
        """Route modules' calls here. Dynamo would notice a patch of `__call__`, even a past one."""
        hook = (lambda module, /, *a, **k: self._call_eagerly(module, a, k)) if is_on else None
        if bool(getattr(nn.Module, compat.COMPILED_CALL)) != is_on:
            setattr(nn.Module, compat.COMPILED_CALL, hook)

    @contextlib.contextmanager
    def _stock_modules(self) -> Iterator[None]:
        was_on = bool(getattr(nn.Module, compat.COMPILED_CALL))
        self._patch_modules(False)
        try:
            yield
        finally:
            self._patch_modules(was_on and self._watches_eager)

    def _compile(self, model: Any = None, **keywords: Any) -> Any:
        if model is None:
            return functools.partial(self._compile, **keywords)
        with frames.pause_profiling():
            compiled = self._stock_compile(model, **keywords)
        if compiled is model:  # a class, or compiling is disabled
            return compiled
        if not isinstance(compiled, nn.Module):
            return self._watch(compiled, model, _Callee(keywords))
        compiled.forward = self._watch(compiled.forward, model, _Callee(keywords))
        return compiled

    def _watch(self, compiled: Callable[..., Any], model: Any, callee: _Callee) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self.is_in_compiled_call:
                return compiled(*args, **kwargs)
            self.is_in_compiled_call = True
            try:
                with frames.pause_profiling(), self._stock_modules():
                    return self._call(compiled, model, callee, Arguments.capture(args, kwargs))
            finally:
                self.is_in_compiled_call = False

        compat.skip_code(watched.__code__)  # as Dynamo skips the function that this wraps
        return functools.wraps(compiled)(watched)

    def _call_eagerly(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        stock = compat.get_uncompiled_call(module)
        if torch.compiler.is_compiling():
            return stock(*args, **kwargs)
        with self._stock_modules():
            callee = self._modules.setdefault(module, _Callee(None))
            return self._call(stock, module, callee, Arguments.capture(args, kwargs))

    def _call(
        self, function: Callable[..., Any], model: Any, callee: _Callee, arguments: Arguments
    ) -> Any:
        run = functools.partial(function, *arguments.args, **arguments.kwargs)
        training = getattr(getattr(model, "__self__", model), "training", None)
        if (mode := (arguments.has_grad, arguments.autocast, training)) not in callee.targets:
            callee.targets[mode] = self._make_target(model, callee.keywords, arguments)
        # No worker can serve from a data loader, or while the command captures a CUDA graph.
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        target = callee.targets[mode]
        if not target or is_capturing or torch.utils.data.get_worker_info():
            return run()
        if callee.keywords is not None:
            self.stop_watching_eager()
        number = self._counts[key := (target.name, callee.keywords is None)]
        self._counts[key] += 1
        lock.acquire()
        return self._handle(ModelCall(target, number, model, callee.keywords or {}, arguments, run))

    def _make_target(
        self, model: Any, keywords: dict[str, Any] | None, arguments: Arguments
    ) -> Target | None:
        """Describe the model, or return None for a function that a library compiles for itself."""
        named = _find_namesake(model)
        is_module = isinstance(named, nn.Module)
        definition = type(named) if is_module else named
        path = self._locate(getattr(inspect.getmodule(definition), "__file__", None))
        if is_module or inspect.ismethod(named):
            path = path or self._locate(getattr(sys.modules["__main__"], "__file__", None))
            path = path or next((file for file, _ in self._walk_users_frames()), None)
        weights = list(named.parameters()) if is_module else []
        leaves = (*weights, *arguments.tensors().values())
        is_here = any(tensor.device.type == device.current().type for tensor in leaves)
        if not path or (keywords is None and not is_here):
            return None
        train = arguments.has_grad and any(tensor.requires_grad for tensor in leaves)
        given = {
            name: value for name in KEYWORDS if (value := (keywords or {}).get(name)) is not None
        }
        options = json.loads(json.dumps(given, default=lambda value: type(value).__name__))
        # Manifests and run directories hold names that were made in just this way.
        shapes = [f"{it.dtype}{it.shape}" for it in weights if not nn.parameter.is_lazy(it)]
        mode = [train, getattr(named, "training", None), str(arguments.autocast), options]
        symbol = f"{_name(definition)}-{codec.digest([shapes, mode])[:4]}"
        is_inductor = (keywords or {}).get("backend") in ("inductor", None)
        autocast: Any = arguments.autocast in AUTOCAST_TYPES and dtype_name(arguments.autocast)
        return Target(
            name=f"{path}:{symbol}",
            path=path,
            compile=options,
            skip_reason=None if is_inductor else "it is compiled, but not by Inductor",
            commands=(self._command,),
            symbol=symbol,
            autocast=autocast or None,
            compile_hint=self._write_hint(model) if keywords is None else None,
        )

    def _locate(self, file: str | None) -> str | None:
        return frames.locate(self._root, file or "/")

    def _walk_users_frames(self) -> Iterator[tuple[str, FrameType]]:
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if path := self._locate(frame.f_code.co_filename):
                yield path, frame

    def _write_hint(self, module: nn.Module) -> str:
        """Return the line that would compile the module, in the words of the code that calls it."""
        places = [(f"{path}:{it.f_lineno}", it.f_locals) for path, it in self._walk_users_frames()]
        names = (
            (name, place)
            for place, variables in reversed(places)
            for name, value in variables.items()
            if value is module
        )
        name, place = next(names, ("model", places[0][0] if places else "a library"))
        # `Module.compile` compiles nothing where `forward` is torch's own, as in a Sequential.
        is_torchs = type(_find_namesake(module)).forward.__module__.startswith("torch.")
        line = f"{name} = torch.compile({name})" if is_torchs else f"{name}.compile()"
        return f"add `{line}` once, before its first call (from {place})"


def _find_namesake(model: Any) -> Any:
    """Return the module or function that a model is named after."""
    while isinstance(model, functools.partial):
        model = model.func
    owner = getattr(model, "__self__", None)
    if isinstance(owner, nn.Module) and getattr(model, "__name__", "") in compat.FORWARD_METHODS:
        model = owner
    return model.module if isinstance(model, DistributedDataParallel) else model


def _name(definition: Any) -> str:
    name: str = getattr(definition, "__qualname__", type(definition).__name__)
    if name.endswith("<lambda>"):
        return f"lambda_{definition.__code__.co_firstlineno}"
    return name.replace("<locals>.", "")
