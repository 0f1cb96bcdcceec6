"""Sees which compiled graphs run, to prove that a worker's are those of the user's command."""

import functools
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from kernelopt.engine.worker import compat
from kernelopt.engine.worker.recording.models import GraphLaunch
from kernelopt.engine.worker.system import origins
from kernelopt.runtime.windows import Window
from kernelopt.runtime.wrapper import Wrapper

MAX_NAMED = 4


class Graph:
    """A graph is one wrapper that Inductor has loaded."""

    def __init__(self, source: str) -> None:
        self.source = source

    @functools.cached_property
    def launches(self) -> tuple[GraphLaunch, ...]:
        return tuple(map(_describe, Wrapper(self.source).windows(1, library_calls=1)))


def _describe(window: Window) -> GraphLaunch:
    return GraphLaunch(window.launches[0].kernel.operations, window.guard)


def watch(on_run: Callable[[Graph], None]) -> None:
    """Call `on_run` whenever a graph runs that is loaded from now on."""

    def wrap(path: str, module: ModuleType) -> None:
        if not (stock := getattr(module, "call", None)):
            return
        graph = Graph(Path(path).read_text(encoding="utf-8"))

        def call(*args: Any) -> Any:
            on_run(graph)
            return stock(*args)

        vars(module)["call"] = call

    compat.watch_wrapper_loads(wrap)
    origins.keep_stack_traces()  # the search finds these graphs in the cache


def list_launches(graphs: Iterable[Graph]) -> tuple[GraphLaunch, ...]:
    return tuple(dict.fromkeys(launch for graph in graphs for launch in graph.launches))


def find_difference(
    searched: Collection[GraphLaunch],
    anywhere: Collection[GraphLaunch],
    in_the_call: Collection[GraphLaunch],
) -> str | None:
    """Say how the searched launches differ from the command's, if they do.

    The command must make each of them somewhere, and they must include all of the call at which it
    was stopped.
    """

    def name_missing(launches: Collection[GraphLaunch], others: Collection[GraphLaunch]) -> str:
        known = {it.guard for it in others}
        names = [*dict.fromkeys(it.name for it in launches if it.guard not in known)]
        return ", ".join(names[:MAX_NAMED]) + " and more" * (len(names) > MAX_NAMED)

    missing = {
        "the search": name_missing(searched, anywhere),
        "the command": name_missing(in_the_call, searched),
    }
    return (
        "; ".join(f"only {who} has this {names}" for who, names in missing.items() if names) or None
    )
