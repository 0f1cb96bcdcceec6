"""A subject with times, which the interpreter has not: its code says how it fares."""

import math
import re
from dataclasses import replace

from kernelopt.engine.agents.stage import AgentStage
from kernelopt.engine.agents.subject import Launch, Task
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.measurements import Resources
from kernelopt.engine.core.types import AgentSettings, Environment, Host, Settings, Verdict
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.store.journal import Journal, Trial

CARD = Environment("2.11.0", "3.6.0", "3.12", "Toy GPU", 90, bandwidth_gbs=4000.0)


class Toy:
    """`takes 5` takes 5 ms, and `takes 2 * 3` takes 6. The limit is 1, and it starts at 10."""

    relatives, start_ms = (), 10.0

    def __init__(self, name="toy", code="takes 10", **more):
        self.id, self.code, self.more = name, code, more
        self.screened, self.examined, self.counted = [], [], []

    def task(self):
        figures = self.start_ms, 1.0, 4_000_000_000
        return Task("model", "toys", f"p0 of {self.id}", self.code, *figures, **self.more)

    def build(self, code, description):
        return code

    def screen(self, candidates):
        self.screened += candidates
        return [self._trial(code) for code in candidates]

    def _trial(self, code):
        trial = Trial("", self.id, code, "screen", "agents", "")
        if "broken" in code:
            return replace(trial, verdict=failed("static", "compile", f"cannot read {code}"))
        return replace(trial, time_ms=math.prod(map(float, re.findall(r"[\d.]+", code))))

    def examine(self, candidate):
        self.examined.append(candidate)
        if "wrong" in candidate:
            return failed("correctness", "non-finite", "it drops NaN")
        return Verdict("correctness", "passed", "")

    def launches(self, candidate):
        return [Launch("kernel", 132, Resources(8, 128, 24, 0))]

    def counters(self, candidate):
        self.counted.append(candidate)
        return {"kernel": {"dram__bytes_read.sum": "12 Gbyte", "smsp__inst_executed.sum": "7"}}


def settings(**fields):
    return Settings(llm="toy-model", agents=AgentSettings(**fields))


def search(
    folder,
    *subjects,
    target="net",
    budget_s=60,
    progress=lambda _: None,
    is_for_graph=False,
    **fields,
):
    """The code that won for each subject, and the team's account."""
    team = AgentStage(
        settings(**fields), Journal(folder / "journal.jsonl"), target, is_for_graph=is_for_graph
    )
    with open_workspace(folder, Host(), Clock(budget_s, progress)) as workspace:
        found = team.search(workspace, CARD, subjects)
    return found, team.account
