"""The agents on a graph match: which of a rule's kernels they get, and that kernel as text."""

import ast
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from kernelopt.engine.agents import code as python
from kernelopt.engine.agents.subject import Draft, SiteSubject, Task
from kernelopt.engine.backends.graph.drafts import DraftSite
from kernelopt.engine.backends.graph.site import MatchSite, MatchWinner
from kernelopt.engine.codegen.tidy import drafts
from kernelopt.engine.core import syntax
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.matches import DraftedForm, Form, Launch, StandIn
from kernelopt.engine.core.plan import KERNEL_PREFIX, make_module
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.search.evaluator import Evaluator

MAX_SITES = 2
MIN_SHARE = 0.05  # of the call's time, that a match could still save; regions want the tokens too


def choose(evaluator: Evaluator, winners: Sequence[MatchWinner]) -> list[MatchSite]:
    """Choose the winning forms with kernels of their own, the costliest first."""
    chosen: list[MatchSite] = []
    for winner in sorted(winners, key=lambda it: -it.time_ms * it.site.match.count):
        site, min_ms = winner.site, MIN_SHARE * winner.site.whole_ms / winner.site.match.count
        if len(chosen) < MAX_SITES and site.needs_sanitizer(winner.candidate):
            subject = MatchSubject(site, evaluator, winners)
            with ignoring(f"offering {site.name} to the agents", Refusal, WorkerFailed, OutOfTime):
                if winner.time_ms >= min_ms and subject.estimate_saving_ms() >= min_ms:
                    chosen.append(site)
    return chosen


class MatchSubject(SiteSubject[MatchSite, Form]):
    """The agents get the launch of the winning form that moves the most bytes."""

    _site: DraftSite

    def __init__(
        self, site: MatchSite, evaluator: Evaluator, winners: Sequence[MatchWinner]
    ) -> None:
        super().__init__(DraftSite(site.match, site.capture, evaluator), evaluator, winners)
        self._form = self._start.candidate if self._start else site.match.forms[0]

    @cached_property
    def _launches(self) -> Sequence[Launch]:
        if not (launches := self._site.list_stock_launches(self._form)):
            raise Refusal("contract", f"{self._form.rule} launches no kernel of its own")
        return launches

    @property
    def _launch(self) -> Launch:
        return max(self._launches, key=lambda launch: _count_bytes([launch]))

    @property
    def start(self) -> DraftedForm:
        """Return the rule's kernel as its own stand-in, so that it is timed as drafts are."""
        step = self._launch.step
        return self._make(self._launch.source, step.kernel, {}, None, self._form.description)

    @cached_property
    def start_ms(self) -> float | None:
        [(_, trial)] = self._evaluator.screen(self._site, [self.start])
        if trial.verdict:
            raise Refusal("contract", trial.verdict.reason)
        return trial.time_ms

    def _find_limit_ms(self) -> float:
        """Return the roofline, or 0 for a form that beats it by skipping what a mask hides."""
        bandwidth = self._context.environment.bandwidth_gbs or math.inf
        limit_ms = _count_bytes(self._launches) / bandwidth / 1e6
        return limit_ms if limit_ms <= (self.start_ms or 0.0) else 0.0

    def estimate_saving_ms(self) -> float:
        return (self.start_ms or 0.0) - self._find_limit_ms()

    def task(self) -> Task:
        launch, step, limit_ms = self._launch, self._launch.step, self._find_limit_ms()
        *helpers, kernel = _list_needed(_read_functions(launch.source), step.kernel)
        settings = {**step.constants, **step.options}
        words = [f"{name}={it}" for name, it in settings.items() if type(it) is int]
        return Task(
            kind="form",
            family=self._site.match.guard,
            contract="\n".join(self._list_terms()),
            code=f"{kernel}\n\nconfigure({', '.join(words)}, grid=({', '.join(step.grid)}))",
            time_ms=self.start_ms,
            limit_ms=limit_ms or None,
            bytes_moved=_count_bytes(self._launches) if limit_ms else None,
            helpers="\n\n".join(helpers),
        )

    def _list_terms(self) -> Iterator[str]:
        launch, step = self._launch, self._launch.step
        yield f"{step.kernel} is a kernel of the graph rewrite {self._form.rule}."
        if others := dict.fromkeys(it.step.kernel for it in self._launches if it is not launch):
            yield f"The times include {', '.join(others)}, whose launches stay as they are."
        first: dict[int, str] = {}
        for name, tensor in launch.tensors.items():
            other = first.setdefault(tensor.buffer, name)
            layout = f"{tensor.dtype}, shape {list(tensor.shape)}, strides {list(tensor.stride)}"
            yield f"{name}: {layout}" if other == name else f"{name} is {other}"
        numbers = (it for it in step.arguments if it.value and not it.is_pointer)
        values = [f"{it.name}={it.value}" for it in numbers]
        values += [f"{name}={it!r}" for name, it in step.constants.items() if type(it) is not int]
        yield ", ".join(values)

    def build(self, code: str, description: str) -> DraftedForm:
        stock, code = self._launch, python.normalize_newlines(code)
        python.parse(code)
        settings, grid, code = dict[str, int](), None, drafts.repair(code)
        for node in ast.parse(code).body:
            match node:
                case ast.Expr(value=ast.Call(func=ast.Name(id="configure"), args=[]) as call):
                    settings, grid = python.read_configuration(call)
                case _ if not (isinstance(node, ast.FunctionDef) or python.is_usual_preamble(node)):
                    why = "there may be functions and one `configure(…)`, and nothing else"
                    raise Refusal("allowlist", f"`{ast.unparse(node):.80}`: {why}")
        name = stock.step.kernel
        *helpers, kernel = _list_needed(_read_functions(stock.source) | _read_functions(code), name)
        kernel = re.sub(rf"(?m)^def {name}\b", f"def {KERNEL_PREFIX}{name}", kernel, count=1)
        source = make_module(f"{text}\n" for text in (*helpers, kernel))
        given = {**stock.step.constants, **stock.step.options}
        settings = {key: value for key, value in settings.items() if given.get(key) != value}
        return self._make(source, KERNEL_PREFIX + name, settings, grid, description)

    def _make(
        self,
        source: str,
        kernel: str,
        settings: dict[str, int],
        grid: Sequence[int] | None,
        description: str,
    ) -> DraftedForm:
        stock, form = self._launch, self._form
        x, y, z, *others = *map(int, grid or stock.step.grid), 1, 1
        if len(others) > 2:
            raise Refusal("grid", "a grid has one to three axes")
        stand_in = StandIn(
            stock.module, stock.step.kernel, stock.guard, kernel, (x, y, z), settings
        )
        return DraftedForm(form.rule, form.name, description, stand_in=stand_in, source=source)

    def list_launches(self, candidate: Form) -> list[tuple[KernelJob, int | None]]:
        job = self._site.compile_jobs(candidate)[0]
        return [(job, math.prod(map(int, job.step.grid)))]

    def prove(self, draft: Draft) -> MatchWinner | None:
        """At the match's smaller sizes, the form runs as it was verified there."""
        with ignoring("a draft for a launch that is gone", Refusal):
            winner = super().prove(draft)
            return winner and replace(winner, below=self._start.below if self._start else ())
        return None


def _count_bytes(launches: Iterable[Launch]) -> int:
    tensors = (tensor for launch in launches for tensor in launch.tensors.values())
    return sum({tensor.buffer: tensor.nbytes for tensor in tensors}.values())


def _read_functions(code: str) -> dict[str, str]:
    functions = (node for node in ast.parse(code).body if isinstance(node, ast.FunctionDef))
    return {node.name: python.extract_source(code, node) for node in functions}


def _list_needed(functions: dict[str, str], kernel: str) -> list[str]:
    """Return the text of each function that the kernel calls, and last its own."""
    needed = [kernel]
    for name in needed:
        used = syntax.find_names(python.parse(functions[name])).intersection(functions)
        needed += sorted(used.difference(needed))
    return [functions[name] for name in reversed(needed)]
