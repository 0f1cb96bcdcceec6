"""The agents' work on one target: its share of time and tokens, its pauses, and its account."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from kernelopt.engine.agents import beam
from kernelopt.engine.agents.beam import Beam
from kernelopt.engine.agents.lab import Lab, NeedsWorkers
from kernelopt.engine.agents.llm import chat
from kernelopt.engine.agents.llm.chat import Reply, Request
from kernelopt.engine.agents.llm.conversation import Conversation
from kernelopt.engine.agents.llm.exchange import FOLDER, Exchange, Paused, Sender
from kernelopt.engine.agents.subject import Brief, Subject, Task
from kernelopt.engine.core import codec
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import (
    AgentsAccount,
    Environment,
    Rejection,
    Settings,
    TargetResult,
)
from kernelopt.engine.processes import ncu
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.workspace import Workspace
from kernelopt.engine.store.journal import Journal, Memo
from kernelopt.engine.store.rundir import RunDirectory
from kernelopt.engine.store.tuning_cache import CacheKey

T = TypeVar("T")

# Of a target's time, what the search without an LLM may take. A resumed run has a new budget.
SHARE_BEFORE = 0.5
SHARE_BEFORE_A_PAUSE = 0.85
TOKENS_PER_SUBJECT = 30_000
NO_ENDPOINT = "neither OPENAI_API_KEY nor OPENAI_BASE_URL is set"


@dataclass(frozen=True)
class Found:
    """Code that passed gates 1 and 2, and beat its task's time."""

    code: str
    description: str
    time_ms: float | None


@dataclass(frozen=True)
class Winners(Generic[T]):
    best: list[T]
    without_agents: list[T]


@dataclass(frozen=True)
class Opening:
    environment: Environment
    briefs: tuple[Brief, ...]
    passed_over: str = ""  # why there are no briefs


def has_endpoint() -> bool:
    return bool(chat.api_key() or os.environ.get("OPENAI_BASE_URL", "").strip())


def _endpoint(clock: Clock, settings: Settings) -> Sender:
    from kernelopt.engine.agents.llm.client import Endpoint  # `openai` takes a second to import

    return Endpoint(clock, settings.agents.timeout_s).send


def _no_endpoint(requests: Sequence[Request]) -> list[Reply]:
    return [Reply(error=NO_ENDPOINT)] * len(requests)


@dataclass(frozen=True)
class Progress:
    waiting: tuple[Path, ...]  # the requests that are open
    failure: str | None  # the endpoint's


def talk_on(directory: RunDirectory, clock: Clock) -> Progress:
    """With the replies that are there, and an endpoint's if one is set. It starts no worker."""
    settings, journal = directory.read_job().settings, Journal(directory.journal)
    send = _endpoint(clock, settings) if has_endpoint() else None
    exchange = Exchange(directory.path / FOLDER, send, pauses=True)
    waiting: list[Path] = []
    for target in dict.fromkeys(name for name, _ in journal.memos if name not in journal.finished):
        waiting += Team(settings, journal, target).replay(exchange)[0]
    return Progress(tuple(dict.fromkeys(waiting)), exchange.failure)


class Team:
    def __init__(self, settings: Settings, journal: Journal, target: str) -> None:
        self._settings, self._journal, self._target = settings, journal, target
        self._pauses = settings.agents.exchange
        self.account: AgentsAccount | None = None

    @property
    def opening(self) -> Opening | None:
        return self._recall("opening", Opening)

    def check_replies(self) -> None:
        """Raises `Paused`, at no cost in workers, if there is nothing to measure yet."""
        if self._settings.llm and self._pauses:
            waiting, needs_workers = self.replay(self._exchange(None))
            if waiting and not needs_workers:
                raise Paused(waiting)

    def replay(self, exchange: Exchange) -> tuple[list[Path], bool]:
        """Talks as far as the journal's measurements reach."""
        if not (opening := self.opening):
            return [], False
        return self._run([self._beam(opening, b, exchange, None) for b in opening.briefs], Beam.run)

    def _exchange(self, send: Sender | None) -> Exchange:
        return Exchange(self._journal.path.with_name(FOLDER), send, pauses=self._pauses)

    def start(self, environment: Environment, kind: type[T], search: Callable[[float], T]) -> T:
        """The result without an LLM, from `search(its share of the time)` or else the journal."""
        if not self._settings.llm:
            return search(1.0)
        if (opening := self.opening) and _card(opening.environment) != _card(environment):
            raise BadInput(
                f"the agents began on {_card(opening.environment)}, and this machine has "
                f"{_card(environment)}: resume there, or start a new run"
            )
        if (result := self._recall("start", kind)) is None:
            share = SHARE_BEFORE if has_endpoint() else 1.0
            result = search(SHARE_BEFORE_A_PAUSE if self._pauses else share)
            self._journal.append(Memo(self._target, "start", codec.encode(result)))
        return result

    def search(
        self, workspace: Workspace, environment: Environment, subjects: Sequence[Subject[Any]]
    ) -> dict[str, Found]:
        """By subject. The most promising comes first. Raises `Paused`."""
        if not self._settings.llm:
            return {}
        clock = workspace.clock
        try:
            opening = self.opening or self._open(workspace, environment, subjects)
        except OutOfTime:
            opening = Opening(environment, (), "no time was left for them")
        except WorkerFailed as failure:
            opening = Opening(environment, (), f"a worker failed ({failure})")
        send = None
        if opening.briefs and not self._pauses:
            send = _endpoint(clock, self._settings) if has_endpoint() else _no_endpoint
        exchange, by_id = self._exchange(send), {s.id: s for s in subjects}
        briefs = [brief for brief in opening.briefs if brief.id in by_id]
        beams = [self._beam(opening, brief, exchange, by_id[brief.id]) for brief in briefs]

        def run(each: Beam) -> None:
            clock.say(f"asking the agents ({beams.index(each) + 1}/{len(beams)})")
            with clock.limit(clock.left_s / (len(beams) - beams.index(each))):
                each.run()

        if waiting := self._run(beams, run, opening.passed_over)[0]:
            raise Paused(waiting)
        found = {}
        for brief, record in zip(briefs, (each.record for each in beams), strict=True):
            workspace.tuning_cache.add_lessons(_topic(brief.task, environment), record.lessons)
            if (best := record.best).number:
                found[brief.id] = Found(best.attempt.code, best.summary, best.attempt.time_ms)
        return found

    def confirmed(
        self, winners: Winners[T], confirm: Callable[[list[T]], TargetResult]
    ) -> TargetResult:
        """If gate 3 or 4 refuses the agents' work, what came before it still gets its turn."""
        result = confirm(winners.best)
        refusal = next((gate for gate in result.gates if gate.status == "failed"), None)
        if not refusal or not winners.without_agents or winners.without_agents == winners.best:
            return result
        result = confirm(winners.without_agents)
        return replace(result, rejected=(Rejection("the agents' best", refusal), *result.rejected))

    def _open(
        self, workspace: Workspace, environment: Environment, subjects: Sequence[Subject[Any]]
    ) -> Opening:
        if not self._pauses and not has_endpoint():
            return Opening(environment, (), NO_ENDPOINT)
        budget = self._settings.agents.tokens
        tasks = [(subject, _without_key(subject.task())) for subject in subjects]
        tasks = [(s, task) for s, task in tasks if not beam.is_at_roofline(task, task.time_ms)]
        chosen = [(s, task) for s, task in tasks if beam.min_round_tokens(task) <= budget]
        chosen = chosen[: max(1, budget // TOKENS_PER_SUBJECT)]
        while any(beam.min_round_tokens(task) > budget // len(chosen) for _, task in chosen):
            chosen.pop()
        briefs = tuple(
            Brief(
                subject.id,
                task,
                tuple(subject.launches(None)),
                workspace.tuning_cache.get(_topic(task, environment)).lessons,
                tokens=budget // len(chosen),
                has_counters=bool(environment.gpu and ncu.find_tool(workspace)),
                pauses=self._pauses,
            )
            for subject, task in chosen
        )
        why = "one round would take more than `tokens`" if tasks else "nothing was left to gain"
        opening = Opening(environment, briefs, "" if briefs else why)
        self._journal.append(Memo(self._target, "opening", codec.encode(opening)))
        return opening

    def _beam(
        self, opening: Opening, brief: Brief, exchange: Exchange, subject: Subject[Any] | None
    ) -> Beam:
        talk = Conversation(exchange, self._settings, brief.tokens)
        lab = Lab(self._journal, self._target, brief.id, subject)
        return Beam(brief, opening.environment, self._settings.agents, talk, lab)

    def _run(
        self, beams: Sequence[Beam], run: Callable[[Beam], None], passed_over: str = ""
    ) -> tuple[list[Path], bool]:
        """Every beam goes as far as it can, so that one pause serves them all.

        Gives the open requests, and whether any beam has something to measure.
        """
        waiting: list[Path] = []
        needs_workers = False
        for each in beams:
            try:
                run(each)
            except Paused as paused:
                waiting += paused.waiting
            except NeedsWorkers:
                needs_workers = True
        endings = dict.fromkeys(each.ending for each in beams)
        self.account = AgentsAccount(
            model=self._settings.llm or "",
            ending="" if "" in endings else "; ".join(endings) or passed_over,
            rounds=sum(each.rounds for each in beams),
            drafts=sum(len(each.record.entries) - 1 for each in beams),
            requests=sum(len(each.talk.requests) for each in beams),
            tokens=sum(each.talk.tokens for each in beams),
            is_estimated=any(each.talk.is_estimated for each in beams),
        )
        return waiting, needs_workers

    def _recall(self, key: str, kind: type[T]) -> T | None:
        memo = self._journal.memos.get((self._target, key))
        return None if memo is None else codec.decode(kind, memo.value)


def _without_key(task: Task) -> Task:
    return replace(task, code=chat.mask_key(task.code), contract=chat.mask_key(task.contract))


def _topic(task: Task, environment: Environment) -> CacheKey:
    return CacheKey(task.kind, task.family, environment.gpu)


def _card(environment: Environment) -> str:
    return f"{environment.gpu or 'no GPU'} with torch {environment.torch}"
