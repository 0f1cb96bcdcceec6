"""The agents' stage of the pipeline: their share of time and tokens, and their pauses."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelopt.engine.agents import beam
from kernelopt.engine.agents.beam import Beam
from kernelopt.engine.agents.drafts import DraftEvaluator, NeedsWorkers
from kernelopt.engine.agents.llm import chat
from kernelopt.engine.agents.llm.chat import Reply, Request
from kernelopt.engine.agents.llm.conversation import AgentsStop, Conversation
from kernelopt.engine.agents.llm.exchange import FOLDER, Exchange, Paused, Sender
from kernelopt.engine.agents.subject import Brief, Draft, Subject, Task
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import AgentsAccount, Environment, Settings
from kernelopt.engine.processes import ncu
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.workspace import Workspace
from kernelopt.engine.search import budget
from kernelopt.engine.store.journal import Journal
from kernelopt.engine.store.rundir import RunDirectory
from kernelopt.engine.store.tuning_cache import CacheKey

TOKENS_PER_SUBJECT = 30_000
NO_ENDPOINT = "neither OPENAI_API_KEY nor OPENAI_BASE_URL is set"


@dataclass(frozen=True)
class Opening:
    """An opening fixes the agents' briefs in the journal, so a resumed run asks the same."""

    environment: Environment
    briefs: tuple[Brief, ...]


@dataclass(frozen=True)
class Closing:
    """This is how the agents left a model's graph stage, for its kernel stage to go on from."""

    account: AgentsAccount
    found: dict[str, Draft] | None  # None while they wait for replies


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


def continue_conversations(directory: RunDirectory, clock: Clock) -> Progress:
    """Go on with the stored replies, and an endpoint's if one is set. No worker is started."""
    settings, journal = directory.read_job().settings, Journal(directory.journal)
    send = _endpoint(clock, settings) if has_endpoint() else None
    exchange = Exchange(directory.path / FOLDER, send, pauses=True)
    waiting: list[Path] = []
    for target in dict.fromkeys(name for name, _ in journal.memos if name not in journal.finished):
        waiting += AgentStage(settings, journal, target).replay(exchange)[0]
    return Progress(tuple(dict.fromkeys(waiting)), exchange.failure)


class AgentStage:
    """The stage runs one beam search for each of a target's subjects.

    A model's graph has a stage of its own. It comes first, and its tokens count toward the next.
    """

    def __init__(
        self, settings: Settings, journal: Journal, target: str, *, is_for_graph: bool = False
    ) -> None:
        self._settings, self._journal, self._target = settings, journal, target
        self._pauses = settings.agents.exchange
        self._is_for_graph = is_for_graph
        self._earlier = (
            None if is_for_graph else AgentStage(settings, journal, target, is_for_graph=True)
        )
        self._account: AgentsAccount | None = None

    def name_memo(self, name: str) -> str:
        """Return the key under which the journal keeps such a memo for this stage."""
        return f"graph {name}" if self._is_for_graph else name

    @property
    def opening(self) -> Opening | None:
        return self._journal.recall(self._target, self.name_memo("opening"), Opening)

    @property
    def _closing(self) -> Closing | None:
        return self._journal.recall(self._target, self.name_memo("closing"), Closing)

    @property
    def _found(self) -> dict[str, Draft] | None:
        return closing.found if (closing := self._closing) else None

    @property
    def _earlier_account(self) -> AgentsAccount | None:
        closing = self._earlier._closing if self._earlier else None
        return closing.account if closing else None

    @property
    def account(self) -> AgentsAccount | None:
        """Return what the agents have done for the target, in this stage and the one before."""
        earlier, own = self._earlier_account, self._account
        return _add(earlier, own) if earlier and own else earlier or own

    def check_replies(self) -> None:
        """Raise `Paused` before any worker starts, if there is nothing to measure yet."""
        if self._settings.llm and self._pauses:
            waiting, needs_workers = self.replay(self._exchange(None))
            if waiting and not needs_workers:
                raise Paused(waiting)

    def replay(self, exchange: Exchange) -> tuple[list[Path], bool]:
        """Repeat the conversation as far as the journal's measurements reach."""
        if self._earlier and self._earlier.opening and self._earlier._found is None:
            return self._earlier.replay(exchange)
        if not (opening := self.opening) or self._found is not None:
            return [], False
        return self._run([self._beam(opening, b, exchange, None) for b in opening.briefs], Beam.run)

    def _exchange(self, send: Sender | None) -> Exchange:
        return Exchange(self._journal.path.with_name(FOLDER), send, pauses=self._pauses)

    @property
    def share_for_rules(self) -> float:
        """Return the share of the search's time that the rules may take before this stage."""
        if self._is_for_graph:  # forms are few, and the agents start from the best
            return 1.0
        if self._settings.llm and self._pauses:
            return budget.RULES_SHARE_BEFORE_A_PAUSE
        return budget.RULES_SHARE if self._settings.llm and has_endpoint() else 1.0

    def check_machine(self, here: Environment) -> None:
        began = (self.opening.environment if self.opening else here).machine
        if began != here.machine:
            raise BadInput(
                f"the agents began on {began}, and this machine has {here.machine}: "
                "resume there, or start a new run"
            )

    def search(
        self, workspace: Workspace, environment: Environment, subjects: Sequence[Subject]
    ) -> dict[str, Draft]:
        """Return what was found, by subject, or raise `Paused`. Give the best subject first."""
        if not self._is_for_graph:
            return self._search(workspace, environment, subjects)
        if (found := self._found) is not None:
            return found
        try:
            with workspace.clock.limit(budget.GRAPH_AGENTS_SHARE * workspace.clock.left_s):
                found = self._search(workspace, environment, subjects)
        finally:
            if self.opening and self._account:
                closing = Closing(self._account, found)
                self._journal.note(self._target, self.name_memo("closing"), closing)
        return found

    def _search(
        self, workspace: Workspace, environment: Environment, subjects: Sequence[Subject]
    ) -> dict[str, Draft]:
        clock = workspace.clock
        opening, passed_over = Opening(environment, ()), None
        try:
            opening = self.opening or self._open(workspace, environment, subjects)
        except AgentsStop as stop:
            passed_over = stop
        except OutOfTime:
            passed_over = AgentsStop("budget", "no time was left for them")
        except WorkerFailed as failure:
            passed_over = AgentsStop("worker", f"a worker failed ({failure})")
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

        has_relatives = any(by_id[brief.id].relatives for brief in briefs)
        with clock.limit(clock.left_s * (1 - budget.RELATIVES_SHARE if has_relatives else 1)):
            waiting, _ = self._run(beams, run, passed_over)
        if waiting:
            raise Paused(waiting)
        found = {}
        for brief, record in zip(briefs, (each.record for each in beams), strict=True):
            workspace.tuning_cache.add_lessons(_cache_key(brief.task, environment), record.lessons)
            if (best := record.best).number:
                found[brief.id] = Draft(best.attempt.code, best.summary)
                # A subject's own winner comes before one that is carried over to it.
                found = self._carry_over(by_id[brief.id], Draft(best.tunable, best.summary)) | found
        return found

    def _carry_over(self, subject: Subject, draft: Draft) -> dict[str, Draft]:
        """Tune a winning draft for each of the subject's relatives, and return where it wins."""
        if not (subject.relatives and subject.may_serve_relatives(draft.code)):
            return {}
        found = {}
        with ignoring("the other relatives", OutOfTime, WorkerFailed):
            for each in subject.relatives:
                evaluator = DraftEvaluator(self._journal, self._target, each.id, each)
                [attempt] = evaluator.try_drafts([draft], each.start_ms)
                if attempt.is_verified:
                    found[each.id] = replace(draft, code=attempt.code)
        return found

    def _open(
        self, workspace: Workspace, environment: Environment, subjects: Sequence[Subject]
    ) -> Opening:
        if not self._pauses and not has_endpoint():
            raise AgentsStop("endpoint", NO_ENDPOINT)
        tokens = self._settings.agents.tokens
        if self._is_for_graph:
            tokens = int(budget.GRAPH_AGENTS_SHARE * tokens)
        elif spent := self._earlier_account:
            tokens -= spent.tokens
        tasks = [(subject, _without_key(subject.task())) for subject in subjects]
        tasks = [(s, task) for s, task in tasks if not beam.is_at_roofline(task, task.time_ms)]
        chosen = [(s, task) for s, task in tasks if beam.min_round_tokens(task) <= tokens]
        chosen = chosen[: max(1, tokens // TOKENS_PER_SUBJECT)]
        while any(beam.min_round_tokens(task) > tokens // len(chosen) for _, task in chosen):
            chosen.pop()
        briefs = tuple(
            Brief(
                subject.id,
                task,
                tuple(subject.launches(None)),
                workspace.tuning_cache.get(_cache_key(task, environment)).lessons,
                tokens=tokens // len(chosen),
                has_counters=bool(environment.gpu and ncu.find_tool(workspace)),
                pauses=self._pauses,
            )
            for subject, task in chosen
        )
        if not briefs and tasks:
            raise AgentsStop("tokens", "one round would take more than `tokens`")
        if not briefs:
            raise AgentsStop("roofline", "nothing was left to gain")
        opening = Opening(environment, briefs)
        self._journal.note(self._target, self.name_memo("opening"), opening)
        return opening

    def _beam(
        self, opening: Opening, brief: Brief, exchange: Exchange, subject: Subject | None
    ) -> Beam:
        conversation = Conversation(exchange, self._settings, brief.tokens)
        evaluator = DraftEvaluator(self._journal, self._target, brief.id, subject)
        return Beam(brief, opening.environment, self._settings.agents, conversation, evaluator)

    def _run(
        self,
        beams: Sequence[Beam],
        run: Callable[[Beam], None],
        passed_over: AgentsStop | None = None,
    ) -> tuple[list[Path], bool]:
        """Take every beam as far as it can go, so that one pause serves them all.

        Return the open requests, and whether any beam has something to measure.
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
        stops = [each.stop for each in beams] or [passed_over]
        ended = [stop for stop in stops if stop] if all(stops) else []
        self._account = AgentsAccount(
            model=self._settings.llm or "",
            ending="; ".join(dict.fromkeys(map(str, ended))),
            stop_causes=tuple(dict.fromkeys(stop.cause for stop in ended)),
            rounds=sum(each.rounds for each in beams),
            drafts=sum(len(each.record.entries) - 1 for each in beams),
            requests=sum(len(each.conversation.requests) for each in beams),
            tokens=sum(each.conversation.tokens for each in beams),
            is_estimated=any(each.conversation.is_estimated for each in beams),
        )
        return waiting, needs_workers


def _add(first: AgentsAccount, second: AgentsAccount) -> AgentsAccount:
    """Add two stages' accounts. While the second waits, the agents have not ended."""
    endings = (*first.ending.split("; "), *second.ending.split("; ")) if second.ending else ()
    causes = (*first.stop_causes, *second.stop_causes) if second.ending else ()
    return AgentsAccount(
        model=second.model,
        ending="; ".join(dict.fromkeys(endings)),
        stop_causes=tuple(dict.fromkeys(causes)),
        rounds=first.rounds + second.rounds,
        drafts=first.drafts + second.drafts,
        requests=first.requests + second.requests,
        tokens=first.tokens + second.tokens,
        is_estimated=first.is_estimated or second.is_estimated,
    )


def _without_key(task: Task) -> Task:
    return replace(task, code=chat.mask_key(task.code), contract=chat.mask_key(task.contract))


def _cache_key(task: Task, environment: Environment) -> CacheKey:
    return CacheKey("model" if task.kind == "form" else task.kind, task.family, environment.gpu)
