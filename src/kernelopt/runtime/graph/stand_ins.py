"""Launches an LLM's kernel in the place of a rule's own, for one exact launch.

The entry gets its own copies of the rule's operators, so no other match is affected.
"""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from ..ledger import Ledger
from ..plans import import_kernels
from ..targets import Entry
from ..text import digest
from .match import Form
from .operators import NAMESPACE


def describe_launch(grid: Any, values: dict[str, Any]) -> tuple[Any, ...]:
    """Return all that a kernel could rely on, other than its tensors' contents."""
    facts = [*grid]
    first: dict[int, str] = {}  # the first parameter that has each address
    for name, value in values.items():
        if isinstance(value, torch.Tensor):
            address, shape = value.data_ptr(), tuple(value.shape)
            axes = zip(shape, value.stride(), strict=True)
            strides = tuple(step * (size > 1) for size, step in axes)
            alias = first.setdefault(address, name)
            facts.append((name, value.dtype, shape, strides, address % 16 == 0, alias))
        else:
            facts.append((name, value))
    return tuple(facts)


def hash_code(module: ModuleType, kernel: Any) -> str:
    """Hash a kernel and its launcher. A later release may change what they agree on."""
    files = map(Path, map(inspect.getfile, (module, kernel.fn)))
    return digest(kernel.fn.__name__, *(it.read_text("utf-8") for it in files))


def compute_guard(code: str, facts: tuple[Any, ...]) -> str:
    """Return the hash that alone authorizes a stand-in."""
    return digest(code, repr(facts))


class StandIn:
    """This is launched like the rule's kernel, and leaves to it every other launch."""

    def __init__(self, module: ModuleType, stated: dict[str, Any], file: Path) -> None:
        self._stock = getattr(module, stated["replaces"])
        self._kernel = getattr(import_kernels(file), stated["kernel"])
        self._grid, self._settings = tuple(stated["grid"]), stated["settings"]
        code = hash_code(module, self._stock)
        self._is_verified = functools.lru_cache(maxsize=64)(
            lambda facts: compute_guard(code, facts) == stated["guard"]
        )
        self.count: Callable[[bool], None]  # is told whether it took each launch

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: Any, *args: Any, **kwargs: Any) -> None:
        values = dict(zip(self._stock.arg_names, args, strict=False)) | kwargs
        is_verified = self._is_verified(describe_launch(grid, values))
        self.count(is_verified)
        if is_verified:
            self._kernel[self._grid](**values | self._settings)
        else:
            self._stock[grid](*args, **kwargs)


def with_stand_in(form: Form, ledger: Ledger, entry: Entry) -> Form:
    """Return the form with operators that launch the entry's stand-in."""
    stated = entry["stand_in"]
    file = ledger.folder / stated["file"]
    namespace = f"{NAMESPACE}_{digest(stated, file.read_text('utf-8'))}"
    # Operators are defined once in a process, whichever folders have this entry.
    known: dict[str, StandIn] = vars(sys).setdefault("_kernelopt_stand_ins", {})
    if namespace not in known:
        module = _copy_module(stated["module"], namespace)
        known[namespace] = StandIn(module, stated, file)
        setattr(module, stated["replaces"], known[namespace])
    known[namespace].count = functools.partial(_count, ledger, entry)
    copies = getattr(torch.ops, namespace)

    def compute(*inputs: Any) -> Any:
        result = form.compute(*inputs)
        for node in inputs[0].node.graph.nodes:
            if getattr(node.target, "namespace", None) == NAMESPACE:
                name = node.target.overloadpacket.__name__
                node.target = getattr(copies, name, node.target.overloadpacket).default
        return result

    return replace(form, compute=compute)


def _copy_module(name: str, namespace: str) -> ModuleType:
    spec: Any = importlib.util.find_spec(f".{name}", __package__)
    module = importlib.util.module_from_spec(spec)
    vars(module)["OPERATOR_NAMESPACE"] = namespace
    spec.loader.exec_module(module)
    return module


def _count(ledger: Ledger, entry: Entry, was_launched: bool) -> None:
    if was_launched:
        ledger.hits[entry["name"]] += 1
    else:
        ledger.fallbacks[entry["name"]] += 1
        ledger.note("verified for another launch, so the rule's kernel ran", [entry])
