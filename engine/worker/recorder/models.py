"""Records the models that a command runs under `torch.compile`."""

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
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.recording import models, store
from kernelopt.engine.worker.recording.arguments import Arguments
from kernelopt.engine.worker.system import frames

MAX_MODELS = 16
MAX_CASES = 8
KEYWORDS = ("mode", "dynamic", "fullgraph", "options")
ADVICE = "Name it in .github/kernelopt.yml instead, as model: FILE.py:FACTORY"


class CompiledCalls:
    """This wraps `torch.compile` to see each call. The command still gets the real compiler."""

    def __init__(
        self, folder: Path, locate: Callable[[str], str | None], home: Callable[[], ImportContext]
    ) -> None:
        self._folder, self._locate, self._home = folder, locate, home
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
            is_forward = isinstance(owner, nn.Module) and model.__name__ in compat.FORWARD_METHODS
            self._record(owner if is_forward else model, keywords, Arguments.capture(args, kwargs))
            self.is_running = True
            try:
                return compiled(*args, **kwargs)
            finally:
                self.is_running = False

    def _record(self, model: Any, keywords: dict[str, Any], arguments: Arguments) -> None:
        target = self._make_target(model, keywords, arguments)
        if target is None or (target.name not in self._cases and len(self._cases) >= MAX_MODELS):
            return
        is_new, cases = target.name not in self._cases, self._cases[target.name]
        try:
            if is_new:
                self._save_model(target, model, keywords, arguments.autocast)
            if (is_new or cases) and len(cases) < MAX_CASES:
                snapshot = store.Snapshot((arguments.args, arguments.kwargs))
                if (shape := snapshot.digest()) not in cases:
                    snapshot.save(f"{models.storage_key(target)}-{len(cases)}")
                    cases.add(shape)
        except store.Unrecordable as error:
            target = replace(target, skip_reason=f"it is compiled, but {error}. {ADVICE}")
        if is_new:
            store.write_json(self._folder / f"{models.storage_key(target)}.model", target)

    def _make_target(
        self, model: Any, keywords: dict[str, Any], arguments: Arguments
    ) -> Target | None:
        """Describe the model, or return None for a function that a library compiles for itself."""
        is_module = isinstance(model, nn.Module)
        definition = type(model) if is_module else model
        path = self._locate(getattr(inspect.getmodule(definition), "__file__", None) or "/")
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
        store.Snapshot((model, autocast)).save(models.storage_key(target))
        store.write_json(store.folder() / f"{models.storage_key(target)}.home", self._home())
