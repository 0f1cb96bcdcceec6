"""Runs the agents on one kernel or region, as a beam search over rounds.

It depends only on the brief, the replies and the measurements, all of which the run directory
keeps. So a resumed run starts it again from the top, and replays it at no cost.
"""

import ast
import logging
from dataclasses import replace

from kernelopt.engine.agents.code import parse
from kernelopt.engine.agents.drafts import DraftEvaluator
from kernelopt.engine.agents.llm import chat
from kernelopt.engine.agents.llm.conversation import AgentsStop, Conversation
from kernelopt.engine.agents.record import Record
from kernelopt.engine.agents.roles import analyst, executor, planner, profiler, summarizer
from kernelopt.engine.agents.roles.executor import Order
from kernelopt.engine.agents.subject import Brief, Counters, Task
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.types import AgentSettings, Environment
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.search.roofline import AT_ROOFLINE

log = logging.getLogger(__name__)

PLATEAU_ROUNDS = 2
# In a round with one plan, this many agents read the code, and this many tokens are spent besides.
READERS = 3
HELPER_READERS = 2  # the Planner and the Executor
ROUND_TOKENS = 8000


def min_round_tokens(task: Task, code: str = "") -> int:
    read = READERS * chat.estimate_tokens(task.contract + (code or task.code))
    return read + HELPER_READERS * chat.estimate_tokens(task.helpers) + ROUND_TOKENS


def is_at_roofline(task: Task, time_ms: float | None) -> bool:
    return bool(time_ms and task.limit_ms and time_ms <= AT_ROOFLINE * task.limit_ms)


class Beam:
    """A beam is the search on one subject. Each round profiles, plans, writes and reviews."""

    def __init__(
        self,
        brief: Brief,
        environment: Environment,
        settings: AgentSettings,
        conversation: Conversation,
        evaluator: DraftEvaluator,
    ) -> None:
        self._brief, self._environment, self._settings = brief, environment, settings
        self.conversation, self._evaluator = conversation, evaluator
        self.record = Record(brief)
        self.rounds = self._last_gain = 0
        self.stop: AgentsStop | None = None
        self._to_repair: list[Order] = []
        self._seen = {_normalize(brief.task.code)}

    def run(self) -> None:
        """Search until `stop` is set. It may raise `Paused` or `NeedsWorkers` before that."""
        try:
            self.stop = self._find_stop()
            while not self.stop:
                self._run_round()
        except AgentsStop as stop:
            self.stop = self.stop or stop
        except OutOfTime:
            self.stop = self.stop or AgentsStop("budget")
        except WorkerFailed as failure:
            self.stop = AgentsStop("worker", f"a worker failed ({failure})")

    def _find_stop(self) -> AgentsStop | None:
        if self._is_unbeatable():
            return AgentsStop("roofline" if self._environment.gpu else "no-gpu")
        if self.rounds >= self._settings.rounds:
            return AgentsStop("rounds")
        if self.rounds - self._last_gain >= PLATEAU_ROUNDS:
            return AgentsStop("no-gain", f"{PLATEAU_ROUNDS} rounds in a row gained nothing")
        return None if self._to_repair or self._can_plan() else AgentsStop("tokens")

    def _can_plan(self) -> bool:
        """Tell whether the tokens suffice for a new plan, beside the repairs that are waiting."""
        needed = min_round_tokens(self._brief.task, self.record.best.attempt.code)
        needed += len(self._to_repair) * executor.estimate_tokens(self.record)
        return self.conversation.tokens_left >= needed

    def _run_round(self) -> None:
        before = self.record.best
        self._prefetch_counters()
        orders = [*self._to_repair, *(self._plan() if self._can_plan() else ())]
        if not orders:
            raise AgentsStop("no-gain", "the Planner had nothing more to try")
        if not self._execute(orders):
            why = self.conversation.complaint or "only repeats"
            raise AgentsStop("no-gain", f"the Executor wrote nothing new ({why})")
        self.rounds += 1
        while self._to_repair and not self._brief.pauses and not self._is_unbeatable():
            self._execute(self._to_repair)
        if has_new_best := self.record.best is not before:
            self._last_gain = self.rounds
        self.stop = self._find_stop()
        if not self.stop:
            self._prefetch_counters()
        if not (self.stop and self._brief.pauses):  # a last summary is not worth a pause
            summarizer.review(self.conversation, self.record, has_new_best=has_new_best)

    def _is_unbeatable(self) -> bool:
        best = self.record.best
        if not self._environment.gpu:
            return best.number > 0
        return is_at_roofline(self._brief.task, best.attempt.time_ms)

    def _plan(self) -> list[Order]:
        conversation, record = self.conversation, self.record
        evidence = profiler.profile(conversation, record, self._environment, self._read_counters)
        findings = f"{evidence}\n{analyst.diagnose(conversation, record, evidence)}"
        # The Planner costs about as much as a draft, and one more is held back for a repair.
        affordable = conversation.tokens_left // executor.estimate_tokens(record) - 2
        count = max(1, min(self._settings.plans, affordable) - len(self._to_repair))
        return planner.plan(conversation, record, findings, count)

    def _read_counters(self) -> Counters:
        best = self.record.best
        return self._evaluator.counters(best.attempt.code if best.number else None)

    def _prefetch_counters(self) -> None:
        """Read all counters while the GPU is at hand, for the Profiler to choose from later."""
        if self._brief.pauses and self._brief.has_counters:
            self._read_counters()

    def _execute(self, orders: list[Order]) -> bool:
        """Have the orders written and measured. Return whether any draft was new."""
        self._to_repair, fresh = [], []
        for order, draft in executor.write(self.conversation, self.record, orders):
            if (key := _normalize(draft.code)) not in self._seen:
                self._seen.add(key)
                fresh.append((order, draft))
        if not fresh:
            return False
        best_ms = self.record.best.attempt.time_ms
        attempts = self._evaluator.try_drafts([draft for _, draft in fresh], best_ms)
        for (order, draft), attempt in zip(fresh, attempts, strict=True):
            entry = self.record.add(draft, attempt)
            log.debug("the agents tried on %s: %s", self._brief.id, entry)
            if attempt.refusal and order.repairs < executor.MAX_REPAIRS:
                refused = draft, attempt.refusal
                self._to_repair.append(replace(order, refused=refused, repairs=order.repairs + 1))
        if not all(attempt.had_time for attempt in attempts):
            raise AgentsStop("budget")
        return True


def _normalize(code: str) -> str:
    try:
        return ast.dump(parse(code))
    except Refusal:  # gate 1 reports it
        return code.strip()
