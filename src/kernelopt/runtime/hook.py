"""Hooks into Inductor."""

from collections.abc import Callable
from pathlib import Path
from typing import Any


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
