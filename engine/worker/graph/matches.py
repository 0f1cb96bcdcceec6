"""Answers the engine's questions about the matches in one model."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from kernelopt.engine.core.matches import DraftedForm, Form, Launch, Match
from kernelopt.engine.core.measurements import Examination, Screening
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.graph.attention import BANDED, FULLY_MASKED, LEFT_PADDED, SATURATING
from kernelopt.engine.worker.graph.drafts import DraftReplay
from kernelopt.engine.worker.graph.kernels import has_operators
from kernelopt.engine.worker.graph.replay import Function, MatchReplay
from kernelopt.engine.worker.graph.tap import GraphTap, Key, Recorded
from kernelopt.engine.worker.measure import examine
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.model.workload import Workload
from kernelopt.engine.worker.system import device, frames
from kernelopt.engine.worker.system.tensors import dtype_name
from kernelopt.runtime.graph.attention.fused import find_attention

FRAME = re.compile(r'File "([^"]+)", line (\d+)')


class ModelMatches:
    """This records the matches of a compiled model, and replays one at a time."""

    def __init__(self, workload: Workload, tap: GraphTap, folder: Path) -> None:
        self._workload, self._tap, self._folder = workload, tap, folder
        self._recorded: dict[str, Recorded] = {}
        self._get_replay = functools.lru_cache(maxsize=2)(self._make_replay)

    def describe(self, measures: bool = True) -> tuple[Match, ...]:
        """Return the matches that the cases reach. Each stands for smaller ones at its places."""
        found: dict[Key, Recorded] = {}
        if (compiled := self._workload.compiled) is not None:
            with device.tolerate("recording the matches", Exception):
                found = self._tap.record(functools.partial(self._workload.call_all, compiled))
        groups: dict[object, list[Match]] = {}
        for key, recorded in found.items():
            with device.tolerate(f"a match of {recorded.match.rule}", Exception):
                match = self._describe(key, recorded)
                if measures:
                    match, self._recorded[match.id] = self._measure(match, recorded), recorded
                groups.setdefault((match.guard, match.places), []).append(match)
        ranked = (sorted(it, key=lambda match: -math.prod(match.sizes)) for it in groups.values())
        return tuple(replace(top, smaller=tuple(rest)) for top, *rest in ranked)

    def list_launches(self, match: str, form: str) -> tuple[Launch, ...]:
        return self._get_replay(match, True, DraftReplay).list_launches(form)

    def screen(self, match: str, form: str | None, draft: DraftedForm | None) -> Screening:
        with self._replaying(match, form, draft, True) as replay:
            return replay.screen()

    def examine(self, match: str, form: str, seed: int, draft: DraftedForm | None) -> Examination:
        """Float64 cannot share dropout's draws, so the hard inputs run without it."""
        attention = find_attention(self._recorded[match].match)
        hard: Sequence[draw.Distribution] = draw.HARD
        if attention and attention.masks and not attention.pattern:
            hard = (*hard, LEFT_PADDED, FULLY_MASKED, *(BANDED if draft else ()))
        if attention and not attention.is_manual:
            hard = [replace(it, saturates=True) if it.name in SATURATING else it for it in hard]
        rounds = [(True, hard, "")]
        if attention and attention.dropout:
            rounds = [(False, hard, ""), (True, draw.ORDINARY, " with dropout")]
        evidence = []
        for has_dropout, distributions, label in rounds:
            with self._replaying(match, form, draft, has_dropout) as replay:
                replay.learn_special_values()
                evidence += [*examine.examine(replay, distributions, seed, label)]
        return Examination(tuple(evidence))

    @contextlib.contextmanager
    def _replaying(
        self, match: str, form: str | None, draft: DraftedForm | None, has_dropout: bool
    ) -> Iterator[MatchReplay]:
        replay = self._get_replay(match, has_dropout, DraftReplay if draft else MatchReplay)
        replay.form = form
        with contextlib.ExitStack() as stack:
            if draft:
                assert isinstance(replay, DraftReplay)
                stack.enter_context(replay.standing_in(draft, self._folder))
            yield replay

    def _make_replay(self, match: str, has_dropout: bool, kind: type[MatchReplay]) -> MatchReplay:
        return kind(self._recorded[match], self._compile, has_dropout=has_dropout)

    def _compile(self, graph: fx.GraphModule) -> Function:
        options = {**self._workload.options, "triton.cudagraphs": False}
        inductor = compat.make_inductor_backend(None, options, False)

        def backend(module: fx.GraphModule, inputs: Any) -> Any:
            with self._tap.pause():
                return inductor(module, inputs)

        return torch.compile(graph.forward, backend=backend, dynamic=False, fullgraph=True)

    def _describe(self, key: Key, recorded: Recorded) -> Match:
        found = recorded.match
        sources = (_locate(self._workload.root, stack) for stack in recorded.places.values())
        return Match(
            found.rule,
            *key,
            forms=tuple(_describe_forms(recorded)),
            sources=tuple(dict.fromkeys(sources)),
            places=tuple(recorded.places),
            nodes=tuple(sorted({node.name for node in found.nodes})),
            count=recorded.count,
            applied=recorded.applied,
            changes_library_calls=found.changes_library_calls,
            float_types=tuple(sorted(map(dtype_name, _find_float_types(recorded)))),
        )

    def _measure(self, match: Match, recorded: Recorded) -> Match:
        found, replay, times = recorded.match, MatchReplay(recorded, self._compile), []
        with_kernels = (form.name for form in found.forms if has_operators(found.trace(form)))
        match = replace(match, launches={name: replay.list_launches(name) for name in with_kernels})
        if not device.has_gpu():
            return match
        time_ms = replay.time(replay.build_graph(None))
        for form in found.forms:
            with device.tolerate(f"timing {found.rule}/{form.name}", Exception):
                times.append(replay.time(replay.build_graph(form.name)))
        if not match.applied and min(times, default=time_ms) < time_ms:
            # The compiler may have that saving already, by fusing or padding on its own.
            with device.tolerate(f"timing {found.rule} as it is compiled", Exception):
                time_ms = replay.time(self._compile(replay.build_graph(None)))
        return replace(match, time_ms=time_ms, best_form_ms=min(times, default=None))


def _find_float_types(recorded: Recorded) -> set[torch.dtype]:
    nodes = (*recorded.match.nodes, *recorded.match.inputs)
    values = (node.meta["example_value"] for node in nodes)
    return {it.dtype for it in values if isinstance(it, Tensor) and it.is_floating_point()}


def _describe_forms(recorded: Recorded) -> Iterator[Form]:
    match, used = recorded.match, _find_float_types(recorded) | {torch.float32, torch.float64}
    for form in match.forms:
        arguments = compat.tree_leaves([(it.args, it.kwargs) for it in match.trace(form).nodes])
        casts = {it for it in arguments if isinstance(it, torch.dtype) and it.is_floating_point}
        narrowings = tuple(sorted(map(dtype_name, casts - used)))
        yield Form(match.rule, form.name, form.description, narrowings)


def _locate(root: Path, trace: str) -> str:
    """Return the innermost line of the user's that is in a stack trace, or else a library's."""
    stack = FRAME.findall(trace)
    for file, line in reversed(stack):
        if path := frames.locate(root, file):
            return f"{path}:{line}"
    file, line = stack[-1] if stack else ("?", 0)
    return f"{file.rpartition('-packages/')[2]}:{line}"
