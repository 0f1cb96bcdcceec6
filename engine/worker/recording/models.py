"""Records what a command runs under `torch.compile`, and loads it again as a model."""

import json
import operator
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from kernelopt.engine.core import codec
from kernelopt.engine.core.protocol import ImportContext
from kernelopt.engine.core.types import Target
from kernelopt.engine.worker.errors import UserCodeError
from kernelopt.engine.worker.recording import command, store
from kernelopt.engine.worker.system import variants


class Called(nn.Module):
    """A function as a module, or either under autocast."""

    def __init__(self, model: Callable[..., Any], autocast: torch.dtype | None, kind: str) -> None:
        super().__init__()
        self.model, self._autocast, self._kind = model, autocast, kind

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._autocast is None:
            return self.model(*args, **kwargs)
        with torch.autocast(self._kind, self._autocast):
            return self.model(*args, **kwargs)


def load(root: Path, target: Target, kind: str) -> tuple[ModuleType, nn.Module, list[Any]]:
    """Its file, the model as the command first called it, and the arguments of each case."""
    command.record(root, target.commands[0])
    key = storage_key(target)
    if not (store.folder() / f"{key}.home").exists():
        raise UserCodeError(f"`{target.commands[0]}` no longer compiles {target.name}")
    home = codec.decode(ImportContext, json.loads((store.folder() / f"{key}.home").read_bytes()))
    file = variants.load(root, target.path, home)

    def restored(name: str) -> Any:
        saved = store.Saved(name)
        return saved.build(saved.tensor, lambda: variants.load(root, home.script or "", home))

    model, autocast = restored(key)
    if isinstance(model, str):
        model = operator.attrgetter(model)(file)
        model = getattr(model, "_torchdynamo_orig_callable", model)
    if autocast or not isinstance(model, nn.Module):
        model = Called(model, autocast, kind)
    cases = sorted(store.folder().glob(f"{key}-*.arguments"))
    return file, model, [restored(case.stem) for case in cases]


def storage_key(target: Target) -> str:
    return codec.digest([target.name, target.commands])
