"""One target's folder, and the next thing that it needs of the GPU.

run/     the run with the agents
before/  a copy of it from its first pause, finished with no round: the result without an LLM

A step resumes run/, whose journal has the rules' search and the rewrites' gates. The kernels meet
gates 3 and 4 only if a draft has won, since nothing else can change the target's row.
"""

import json
import os
import shutil
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from types import SimpleNamespace

from benchmarks.agents.retime import retime
from benchmarks.models import runs
from kernelopt.engine import optimize
from kernelopt.engine.agents import stage
from kernelopt.engine.agents.llm.exchange import FOLDER, Exchange
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.types import Job, Target
from kernelopt.engine.store.journal import Journal
from kernelopt.engine.store.rundir import RunDirectory

MIN_ROOFLINE_RATIO = 1.2
SUITES = ("kernels", "models", "fla")


def suite_of(line):
    """A target's name starts with its suite, unless that is the first."""
    prefix = line.partition("/")[0]
    return prefix if prefix in SUITES else SUITES[0]


class NothingToConfirm(Exception):
    """The agents have stopped, and none of their drafts won."""


@dataclass(frozen=True)
class Trial:
    folder: Path
    line: str  # of targets.txt

    @property
    def name(self):
        return self.line.split()[0]

    @property
    def kind(self):
        return self.line.split()[1]

    @property
    def run(self):
        return RunDirectory(self.folder / "run")

    def target(self):
        """With its root, which may be elsewhere at each call."""
        if self.kind == "workload":
            factory = self.line.split()[2]
            name = factory.removesuffix("_small")
            return str(runs.ROOT), runs.target_of(name, SimpleNamespace(small=name != factory))
        _, kind, root, place, *command = self.line.split()
        root, (pattern, _, symbol) = Path(os.path.expandvars(root)).resolve(), place.partition(":")
        if len(files := [*root.glob(pattern)]) != 1:
            raise SystemExit(f"{self.name}: {len(files)} files match {root / pattern}")
        path, commands = str(files[0].relative_to(root)), (" ".join(command),) * bool(command)
        return str(root), Target(self.name, path, kind, commands=commands, symbol=symbol or None)

    def read(self, name):
        file = self.folder / f"{name}.json"
        return json.loads(file.read_text()) if file.exists() else None

    def write(self, name, value):
        (self.folder / f"{name}.json").write_text(json.dumps(value, indent=1))

    @property
    def distance(self):
        """From the roofline, once the target has started. With no roofline, it counts as 1."""
        return (start := self.read("start")) and (start["distance"] or 1.0)

    @property
    def is_left_out(self):
        may_drop_out = suite_of(self.line) == "kernels" and self.kind != "helion"
        return bool(may_drop_out and self.distance and self.distance < MIN_ROOFLINE_RATIO)

    @property
    def result(self):
        return self.run.read_result().targets[0] if self.run.finished else None

    @property
    def has_gain(self):
        return any(each.proposer == "agents" for each in self.result.replacements)

    def replay(self):
        """The agents' account, as far as their replies and measurements reach."""
        job = self.run.read_job()
        agents = stage.AgentStage(job.settings, Journal(self.run.journal), job.targets[0].name)
        agents.replay(Exchange(self.run.path / FOLDER, None, pauses=True))
        return agents.account

    @property
    def have_agents_lost(self):
        if not self.read("start") or "opening" not in self._read_memos():  # the regions' is to come
            return False
        if not (account := self.replay()) or not account.stop_causes:
            return False
        trials = Journal(self.run.journal).trials_of(self.run.read_job().targets[0].name)
        return not any(it.proposer == "agents" and it.passed for it in trials.values())

    def waiting(self):
        """The open requests. An endpoint answers them first, if one is set."""
        if self.is_left_out or not self.run.started:
            return ()
        return stage.continue_conversations(self.run, Clock(float("inf"), print)).waiting

    @property
    def is_done(self):
        if self.is_left_out or self.have_agents_lost:
            return True
        is_decided = self.result and self.result.is_final
        return bool(is_decided and (not self.has_gain or self.read("gain")))

    def step(self, settings, host):
        root, target = self.target()
        if self.kind == "workload":
            settings = replace(settings, library_calls="compete")
        job, started = Job(root, (target,), settings, host), time.monotonic()
        if not (self.result and self.result.is_final):
            try:
                result = self._search(job, self.run)
            except NothingToConfirm:
                self._add_seconds(time.monotonic() - started)
                return
            if result.targets[0].outcome == "skipped":
                shutil.rmtree(self.run.path)  # or it would count as kept
                return
            self._add_seconds(result.engine_s)
            if not self.read("start"):
                self._note_start(result)
        if self.result.is_final and self.has_gain:
            before = RunDirectory(self.folder / "before")
            no_round = replace(settings, agents=replace(settings.agents, rounds=0))
            [baseline] = self._search(replace(job, settings=no_round), before).targets
            if baseline.rewrites != self.result.rewrites:  # they were undecided at the first pause
                print(f"{self.name}: its two runs differ in their rewrites; delete {self.folder}")
            elif baseline.is_final:
                self.write("gain", [asdict(case) for case in retime(job, before, self.run)])

    def _add_seconds(self, seconds):
        self.write("seconds", (self.read("seconds") or 0) + seconds)

    def _report(self, text):
        if self.have_agents_lost:
            raise NothingToConfirm
        print(f"{self.name}: {text}", flush=True)

    def _search(self, job, directory):
        result = optimize.run(job, directory, self._report)
        print(f"{self.name}: {result.targets[0].outcome}: {result.targets[0].reason}", flush=True)
        return result

    def _read_memos(self):
        return {key: memo.value for (_, key), memo in Journal(self.run.journal).memos.items()}

    def _note_start(self, result):
        """How far the result without an LLM is from the roofline, before any agent has spoken."""
        memos = self._read_memos()
        if not memos.keys() & {"graph opening", "opening"} and not result.targets[0].is_final:
            return
        distance, saved_ms = None, memos.get("checkpoint", {}).get("saving_ms", 0.0)
        if profile := result.targets[0].profile:
            distance = profile.limit * (1 - saved_ms / profile.call_ms)
        for task in (brief["task"] for brief in memos.get("opening", {}).get("briefs", [])[:1]):
            if not distance and task["time_ms"] and task["bytes_moved"]:
                roofline_ms = task["bytes_moved"] / result.environment.bandwidth_gbs / 1e6
                distance = task["time_ms"] / roofline_ms
        shutil.copytree(self.run.path, self.folder / "before", dirs_exist_ok=True)
        self.write("start", {"distance": distance, **asdict(result.environment)})
