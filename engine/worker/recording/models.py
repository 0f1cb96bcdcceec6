"""Loads again, as a model, what a command ran under `torch.compile`."""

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
from kernelopt.engine.worker import compat, errors
from kernelopt.engine.worker.recording import command, store
from kernelopt.engine.worker.system import device, variants


class CallWrapper(nn.Module):
    """This module wraps a function, or runs a function or another module under autocast."""

    def __init__(self, model: Callable[..., Any], autocast: torch.dtype | None) -> None:
        super().__init__()
        self.model, self._autocast, self._kind = model, autocast, device.current().type

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._autocast is None:
            return self.model(*args, **kwargs)
        with torch.autocast(self._kind, self._autocast):
            return self.model(*args, **kwargs)


def load(root: Path, target: Target) -> tuple[ModuleType, nn.Module, list[Any]]:
    """Return the model's file, the model as the command first called it, and each case."""
    command.record(root, target.commands[0])
    key = storage_key(target)
    if not (home_file := store.folder() / f"{key}.home").exists():
        raise errors.UserCodeError(f"`{target.commands[0]}` no longer compiles {target.name}")
    home = codec.decode(ImportContext, json.loads(home_file.read_bytes()))
    file = variants.load(root, target.path, home)

    def restore(name: str) -> Any:
        saved = store.Saved(name)
        return saved.build(saved.tensor, root, home)

    model, autocast = restore(key)
    if isinstance(model, str):
        model = operator.attrgetter(model)(file)
        model = getattr(model, compat.ORIGINAL_FUNCTION, model)
    if autocast or not isinstance(model, nn.Module):
        model = CallWrapper(model, autocast)
    cases = sorted(store.folder().glob(f"{key}-*.arguments"))
    return file, model, [restore(case.stem) for case in cases]


def storage_key(target: Target) -> str:
    return codec.digest([target.name, target.commands])
