"""Runs the Action's entry in this process, as a runner would, with the stand-in engine."""

import json
import re
from dataclasses import dataclass
from unittest import mock

from kernelopt.bot import action
from kernelopt.bot.pipeline.machine import Machine
from kernelopt.bot.pipeline.storage import Storage
from kernelopt.engine import check, optimize
from kernelopt.engine.core.types import Host
from tests.support import standin
from tests.support.project import WRITER


@dataclass(frozen=True)
class Step:
    exit_code: int
    outputs: dict
    summary: str


class Bot:
    def __init__(self, project, folder):
        self.project = project
        self.folder = folder
        self.environment = project.bot_environment()
        self.host = Host(sandbox="none")
        self.storage = Storage(folder / "storage")
        self.engine = standin.engine
        self.checker = check.run
        self.meanwhile = None  # called once, while the next run is in flight
        self.on_compared = None  # the last run's, for an engine that compares
        self.jobs = []

    def sees(self, number, action="opened"):
        return self.handle("pull_request", self.project.pull_event(number, action))

    def is_told(self, number, text, by=WRITER):
        """The reactions that the comment gets."""
        comment = self.project.comment(number, text, by)
        self.handle("issue_comment", self.project.comment_event(number, comment))
        return self.project.reactions(comment)

    def runner_environment(self, name, payload):
        files = {"GITHUB_EVENT_PATH": json.dumps(payload)}
        files |= {"GITHUB_OUTPUT": "", "GITHUB_STEP_SUMMARY": ""}
        for variable, text in files.items():
            (self.folder / variable).write_text(text)
        paths = {variable: str(self.folder / variable) for variable in files}
        return {**self.environment, **paths, "GITHUB_EVENT_NAME": name}

    def handle(self, name, payload):
        machine = Machine(self.storage, self.host, lambda _: None)
        with (
            mock.patch.object(optimize, "run", self._engine),
            mock.patch.object(check, "run", self.checker),
        ):
            return self.step(action.run(self.runner_environment(name, payload), machine))

    def step(self, exit_code):
        written = (self.folder / "GITHUB_OUTPUT").read_text()
        outputs = {m[1]: m[3] for m in re.finditer(r"(?ms)^([\w-]+)<<(\w+)\n(.*?)\n\2$", written)}
        return Step(exit_code, outputs, (self.folder / "GITHUB_STEP_SUMMARY").read_text())

    def _engine(self, job, directory, progress, on_compared=None):
        self.jobs.append(job)
        meanwhile, self.meanwhile = self.meanwhile, None
        if meanwhile:
            meanwhile()
        self.on_compared = on_compared
        return self.engine(job, directory, progress)
