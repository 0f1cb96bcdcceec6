"""Hooks into Inductor, without being the one that imports it."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[], None]) -> None:
    """Call back as soon as the module has been imported, which may be now."""
    if name in sys.modules:
        callback()
    else:
        sys.meta_path.insert(0, _Watcher(name, callback))


class _Watcher:
    """This finder lets the others find one module, and stands in for its loader."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback, self._is_watching = name, callback, True

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name or not self._is_watching:
            return None
        self._is_watching = False
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_watching = True
        if spec:
            self._loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: Any) -> Any:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        # It stays in sys.meta_path, over which another thread may be iterating.
        self._is_watching = False
        self._callback()


def active() -> dict[Path, Any]:
    """Return the runtime of each folder that is hooked in, whatever its version."""
    from torch._inductor.codecache import PyCodeCache

    if not hasattr(PyCodeCache, "_kernelopt_runtimes"):
        PyCodeCache._kernelopt_runtimes = {}  # type: ignore[attr-defined]
    return PyCodeCache._kernelopt_runtimes  # type: ignore[attr-defined,no-any-return]


def intercept(edit: Callable[[str, list[str], dict[str, Any]], None]) -> None:
    """Call `edit(stock_source, lines, module_globals)` as Inductor loads each wrapper.

    Edits keep every line in its place, so that hooks can be chained.
    """
    from torch._inductor.codecache import PyCodeCache

    load = PyCodeCache.load_by_key_path

    def hook(
        key: str, path: str, linemap: Any = None, attrs: Any = None, **rest: Any
    ) -> Any:
        if attrs is not None:
            source = Path(path).read_text(encoding="utf-8")
            attrs, lines = {"_kernelopt_stock": source, **attrs}, source.split("\n")
            edit(attrs["_kernelopt_stock"], lines, attrs)
            if (edited := "\n".join(lines)) != source:
                key, path = PyCodeCache.write(edited)
        return load(key, path, linemap, attrs, **rest)

    PyCodeCache.load_by_key_path = staticmethod(hook)  # type: ignore[method-assign]


def intercept_graphs(around: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """Call `around(graph_module, compile_it)` in the place of Inductor's backend.

    This comes before any cache is consulted, so a changed graph has a key of its own.
    It takes none of Inductor's slots for passes, which stay the user's.
    """
    import torch

    backend: Any = torch._TorchCompileInductorWrapper
    call = backend.__call__

    def hook(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        return around(module, lambda: call(self, module, *args, **kwargs))

    backend.__call__ = hook
