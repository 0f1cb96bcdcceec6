"""Activates a folder.

Nothing here imports torch. The parts that do are imported when something compiles.
"""

import atexit
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import hook, namesakes
from .ledger import Ledger, is_set


class Runtime(Ledger):
    """A runtime applies one folder to what Inductor compiles."""

    enabled = True
    is_started = False

    def start(self) -> None:
        self.is_started = True
        hook.when_imported("torch._inductor.codecache", self._hook_in)
        hook.when_imported("torch._dynamo", self._hook_into_backend)

    def _hook_into_backend(self) -> None:
        with self.containing_errors():
            hook.intercept_graphs(self.rewrite)

    def _hook_in(self) -> None:
        with self.containing_errors():
            hook.intercept(self.edit)
            hook.active()[self.folder] = self

    @property
    def is_on(self) -> bool:
        return self.enabled and not is_set("DISABLE")

    def rewrite(self, module: Any, compile_it: Callable[[], Any]) -> Any:
        """Apply the folder's rewrites to a graph of Dynamo's, and compile it."""
        if self.is_on:
            with self.containing_errors():
                if entries := self.select("rewrites"):
                    from .graph.rewrite import rewrite

                    rewrite(self, entries, module)
            with self.containing_errors():
                # Their own hooks come too late for this graph.
                for runtime in namesakes.activate_hidden():
                    runtime.rewrite(module, lambda: None)
        return compile_it()

    def edit(self, source: str, lines: list[str], scope: dict[str, Any]) -> None:
        """Swap the folder's kernels into the lines of a wrapper."""
        if self.is_on:
            with self.containing_errors():
                if entries := self.select("replacements"):
                    from . import replace

                    replace.edit(self, entries, source, lines, scope)
            with self.containing_errors():
                # Their own hooks come too late for this wrapper.
                for runtime in namesakes.activate_hidden():
                    runtime.edit(source, lines, scope)


def activate(folder: Path) -> Runtime:
    """Apply the folder to graphs compiled from now on. This is safe to repeat."""
    # One folder can be imported under several names, so no module can keep this list.
    known: dict[Path, Runtime] = vars(sys).setdefault("_kernelopt_folders", {})
    new = Runtime(folder.resolve())
    runtime = known.setdefault(new.folder, new)
    if runtime is new and is_set("REPORT"):
        atexit.register(runtime.report)
    if not runtime.is_started and not is_set("DISABLE"):
        runtime.start()
    return runtime
