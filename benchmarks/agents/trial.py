"""One target's folder, and the next thing that it needs of the GPU.

run/     the run with the agents
before/  a copy of it from its first pause, finished with no round: the result without an LLM
"""

import json
import os
import shutil
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from benchmarks.agents.retime import retime
from kernelopt.engine import optimize
from kernelopt.engine.agents import stage
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.types import Job, Target
from kernelopt.engine.store.journal import Journal
from kernelopt.engine.store.rundir import RunDirectory

MIN_ROOFLINE_RATIO = 1.2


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
    def is_left_out(self):
        start = self.read("start")
        return bool(start and start["distance"] < MIN_ROOFLINE_RATIO and self.kind != "helion")

    @property
    def result(self):
        return self.run.read_result().targets[0] if self.run.finished else None

    @property
    def has_gain(self):
        return any(each.proposer == "agents" for each in self.result.replacements)

    def waiting(self):
        """The open requests. An endpoint answers them first, if one is set."""
        if self.is_left_out or not self.run.started:
            return ()
        return stage.continue_conversations(self.run, Clock(float("inf"), print)).waiting

    @property
    def is_done(self):
        is_decided = self.result and self.result.is_final
        return self.is_left_out or bool(is_decided and (not self.has_gain or self.read("gain")))

    def step(self, settings, host):
        root, target = self.target()
        job = Job(root, (target,), settings, host)
        if not (self.result and self.result.is_final):
            result = self._search(job, self.run)
            self.write("seconds", (self.read("seconds") or 0) + result.engine_s)
            if not self.read("start"):
                self._note_start(result)
        if self.result.is_final and self.has_gain:
            before = RunDirectory(self.folder / "before")
            no_round = replace(settings, agents=replace(settings.agents, rounds=0))
            if self._search(replace(job, settings=no_round), before).targets[0].is_final:
                self.write("gain", [asdict(case) for case in retime(job, before, self.run)])

    def _search(self, job, directory):
        result = optimize.run(
            job, directory, lambda text: print(f"{self.name}: {text}", flush=True)
        )
        print(f"{self.name}: {result.targets[0].outcome}: {result.targets[0].reason}", flush=True)
        return result

    def _note_start(self, result):
        """How far the result without an LLM is from the roofline, before any agent has spoken."""
        memos = {key: memo.value for (_, key), memo in Journal(self.run.journal).memos.items()}
        if "opening" not in memos and not result.targets[0].is_final:
            return
        distance, saved_ms = None, memos.get("checkpoint", {}).get("saving_ms", 0.0)
        if profile := result.targets[0].profile:
            distance = profile.limit * (1 - saved_ms / profile.call_ms)
        for task in (brief["task"] for brief in memos.get("opening", {}).get("briefs", [])[:1]):
            if not distance and task["time_ms"] and task["bytes_moved"]:
                roofline_ms = task["bytes_moved"] / result.environment.bandwidth_gbs / 1e6
                distance = task["time_ms"] / roofline_ms
        shutil.copytree(self.run.path, self.folder / "before", dirs_exist_ok=True)
        self.write("start", {"distance": distance or 1.0, **asdict(result.environment)})
