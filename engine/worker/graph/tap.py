"""Taps the graphs that Dynamo hands to Inductor, and records the matches in them."""

import contextlib
import copy
import functools
import itertools
import pkgutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx

from kernelopt.engine.worker.system import device
from kernelopt.runtime import hook
from kernelopt.runtime.graph import rules
from kernelopt.runtime.graph.find import find_matches
from kernelopt.runtime.graph.match import Match
from kernelopt.runtime.graph.rewrite import rewrite
from kernelopt.runtime.graph.splice import identify_shared
from kernelopt.runtime.graph.writes import Writes
from kernelopt.runtime.ledger import Ledger

RULES = [module.name.replace("_", "-") for module in pkgutil.iter_modules(rules.__path__)]

Key = tuple[str, tuple[int, ...]]  # a guard, and the sizes of the inputs


@dataclass
class Recorded:
    """This is a match with the values that its first occurrence read, and all its occurrences."""

    match: Match
    values: dict[fx.Node, Any]  # of each node that it reads and does not compute
    autocast: torch.dtype | None
    applied: str | None
    strides: dict[fx.Node, tuple[int, ...]]  # as in the model, whereas `values` are dense copies
    places: dict[str, str] = field(default_factory=dict)  # each node's stack trace
    count: int = 0
    preparations: set[object] = field(default_factory=set)  # the places' distinct shared inputs


class GraphTap:
    """A tap applies the given rewrites. It leaves a graph in which no rule matches as it is."""

    def __init__(self, rewrites: Sequence[dict[str, Any]]) -> None:
        self._rewrites, self._is_on = rewrites, True
        self._recorded: dict[Key, Recorded] | None = None
        self._graphs = 0  # in which something matched
        hook.intercept_graphs(self._compile)

    def pause(self) -> contextlib.AbstractContextManager[object]:
        return mock.patch.object(self, "_is_on", False)

    def record(self, run: Callable[[], object]) -> dict[Key, Recorded]:
        """Run the compiled model, with each graph that has a match interpreted as it was traced."""
        recorded: dict[Key, Recorded] = {}
        if self._graphs:
            with mock.patch.object(self, "_recorded", recorded):
                run()
        return recorded

    def _compile(self, module: fx.GraphModule, compile_it: Callable[[], Any]) -> Any:
        if not self._is_on or not _find_all(module):
            return compile_it()
        traced = fx.GraphModule(module, copy.deepcopy(module.graph))  # Inductor changes its own
        matches, number = _find_all(traced), self._graphs
        applied = rewrite(Ledger(Path()), self._rewrites, module)
        compiled = compile_it()
        self._graphs += 1

        def call(*args: Any) -> Any:
            if self._recorded is None:
                return compiled(*args)
            return _Recorder(traced, number, matches, applied, self._recorded).run(*args)

        return call


def _find_all(module: fx.GraphModule) -> list[Match]:
    """Return the matches. A rule that raises costs only its own."""
    matches: list[Match] = []
    writes = functools.cache(lambda: Writes(module.graph))
    for rule in RULES:
        with device.tolerate(f"the rule {rule}", Exception):
            matches += find_matches(writes(), [rule])
    return matches


class _Recorder(fx.Interpreter):
    def __init__(
        self,
        module: fx.GraphModule,
        number: int,
        matches: Sequence[Match],
        applied: dict[str, str],
        recorded: dict[Key, Recorded],
    ) -> None:
        super().__init__(module)
        self._number, self._applied, self._recorded = number, applied, recorded
        # After a graph break, a node's own trace starts at the frame that was compiled.
        stack = [*traceback.walk_stack(None)]
        below = itertools.takewhile(lambda it: it[0].f_code is not GraphTap.record.__code__, stack)
        self._callers = "".join(traceback.StackSummary.extract(below).format()[::-1])
        self._open = [(match, dict[fx.Node, Any]()) for match in matches]

    def run_node(self, n: fx.Node) -> Any:
        for match, values in self._open:
            if n in match.nodes:
                values |= {it: self.env[it] for it in n.all_input_nodes if it not in match.nodes}
            if n is match.outputs[-1]:
                self._note(match, values)
                values.clear()
        return super().run_node(n)

    def _note(self, match: Match, values: dict[fx.Node, Any]) -> None:
        key = match.guard, tuple(size for node in match.inputs for size in values[node].shape)
        if key not in self._recorded:
            kind = device.current().type
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            applied = self._applied.get(match.output.name)
            strides = {node: it.stride() for node, it in values.items() if isinstance(it, Tensor)}
            self._recorded[key] = Recorded(match, dict(_copy(values)), autocast, applied, strides)
        trace = self._callers + (match.output.stack_trace or "")
        self._recorded[key].places[f"{self._number}:{match.output.name}"] = trace
        self._recorded[key].count += 1
        self._recorded[key].preparations.add((self._number, *map(identify_shared, match.shared)))


def _copy(values: dict[fx.Node, Any]) -> Iterator[tuple[fx.Node, Any]]:
    for node, value in values.items():
        if isinstance(value, Tensor):
            yield node, value.detach().clone().requires_grad_(value.requires_grad)
        else:
            yield node, value
