"""Records what a command runs under `torch.compile`, and loads it again as a model."""

import functools
import inspect
import json
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from kernelopt.engine.core import codec
from kernelopt.engine.core.protocol import ImportContext
from kernelopt.engine.core.types import Target
from kernelopt.engine.worker.recording import store
from kernelopt.engine.worker.recording.arguments import Arguments
from kernelopt.engine.worker.recording.models import storage_key
from kernelopt.engine.worker.system import frames

MAX_MODELS = 16
MAX_CASES = 8
KEYWORDS = ("mode", "dynamic", "fullgraph", "options")
FORWARDS = ("_call_impl", "forward", "__call__")
ADVICE = "Name it in .github/kernelopt.yml instead, as model: FILE.py:FACTORY"


class CompiledCalls:
    """The command still gets the real `torch.compile`. This only looks at each call."""

    def __init__(
        self, folder: Path, place: Callable[[str], str | None], home: Callable[[], ImportContext]
    ) -> None:
        self._folder, self._place, self._home = folder, place, home
        self._command = os.environ["KERNELOPT_RECORD_COMMAND"]
        self._modules: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self._cases: dict[str, set[str]] = defaultdict(set)
        self.is_running = self._has_modules = False
        self._stock = torch.compile
        torch.compile = functools.wraps(self._stock)(lambda *a, **k: self._compile(*a, **k))

    def _compile(self, model: Any = None, **keywords: Any) -> Any:
        if model is None:
            return functools.partial(self._compile, **keywords)
        with frames.pause_profiling():
            compiled = self._stock(model, **keywords)
        if inspect.isclass(model):
            return compiled
        if isinstance(compiled, nn.Module):
            if not self._has_modules:
                self._watch_modules(type(compiled))
            self._modules[compiled] = (model, keywords)
            return compiled

        @functools.wraps(compiled)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return compiled(*args, **kwargs)
            return self._call(compiled, model, keywords, args, kwargs)

        return watched

    def _watch_modules(self, kind: Any) -> None:
        stock, self._has_modules = kind.__call__, True

        def watched(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or module not in self._modules:
                return stock(module, *args, **kwargs)
            model, keywords = self._modules[module]
            return self._call(functools.partial(stock, module), model, keywords, args, kwargs)

        kind.__call__ = watched

    def _call(self, compiled: Any, model: Any, keywords: Any, args: Any, kwargs: Any) -> Any:
        if self.is_running:
            return compiled(*args, **kwargs)
        with frames.pause_profiling():
            owner = getattr(model, "__self__", None)
            is_forward = isinstance(owner, nn.Module) and model.__name__ in FORWARDS
            self._record(owner if is_forward else model, keywords, Arguments.here(args, kwargs))
            self.is_running = True
            try:
                return compiled(*args, **kwargs)
            finally:
                self.is_running = False

    def _record(self, model: Any, keywords: dict[str, Any], arguments: Arguments) -> None:
        target = self._target(model, keywords, arguments)
        if target is None or (target.name not in self._cases and len(self._cases) >= MAX_MODELS):
            return
        is_new, cases = target.name not in self._cases, self._cases[target.name]
        try:
            if is_new:
                self._save_model(target, model, keywords, arguments.autocast)
            if (is_new or cases) and len(cases) < MAX_CASES:
                snapshot = store.Snapshot((arguments.args, arguments.kwargs))
                if (shape := snapshot.digest()) not in cases:
                    snapshot.save(f"{storage_key(target)}-{len(cases)}")
                    cases.add(shape)
        except store.Unrecordable as error:
            target = replace(target, skip_reason=f"it is compiled, but {error}. {ADVICE}")
        if is_new:
            text = json.dumps(codec.encode(target))
            store.write_atomically(self._folder / f"{storage_key(target)}.model", text.encode())

    def _target(self, model: Any, keywords: dict[str, Any], arguments: Arguments) -> Target | None:
        """None for a function that a library compiles for its own use."""
        is_module = isinstance(model, nn.Module)
        definition = type(model) if is_module else model
        path = self._place(getattr(inspect.getmodule(definition), "__file__", None) or "/")
        if not (path := path or (self._home().script if is_module else None)):
            return None
        weights = list(model.parameters()) if is_module else []
        leaves = (*weights, *arguments.tensors().values())
        train = arguments.has_grad and any(tensor.requires_grad for tensor in leaves)
        options = {name: keywords[name] for name in KEYWORDS if keywords.get(name) is not None}
        options = json.loads(json.dumps(options, default=str))
        shapes = [f"{weight.dtype}{weight.shape}" for weight in weights]
        mode = [train, getattr(model, "training", None), str(arguments.autocast), options]
        name = getattr(definition, "__qualname__", "function")
        symbol = f"{name}-{codec.digest([shapes, mode])[:4]}"
        commands = (self._command,)
        return Target(
            f"{path}:{symbol}", path, train=train, compile=options, commands=commands, symbol=symbol
        )

    def _save_model(self, target: Target, model: Any, keywords: Any, autocast: object) -> None:
        if keywords.get("backend", "inductor") != "inductor" or keywords.get("disable"):
            raise store.Unrecordable("not by Inductor")
        if not isinstance(model, nn.Module):
            if not inspect.isfunction(model) or "<" in model.__qualname__:
                raise store.Unrecordable("it is neither a module nor a top-level function")
            model = model.__qualname__
        store.Snapshot((model, autocast)).save(storage_key(target))
        home = json.dumps(codec.encode(self._home())).encode()
        store.write_atomically(store.folder() / f"{storage_key(target)}.home", home)
