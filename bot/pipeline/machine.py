"""The machine that runs a job: its engine, its storage and its interpreter."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from kernelopt.bot.pipeline.storage import Storage
from kernelopt.engine import check
from kernelopt.engine.config import Config
from kernelopt.engine.core.types import Host, Job, Result
from kernelopt.engine.store.rundir import RunDirectory

Progress = Callable[[str], None]
Engine = Callable[[Job, RunDirectory, Progress], Result]
Checker = Callable[[Path, Config, Host, Progress], check.Checkup]


@dataclass(frozen=True)
class Machine:
    engine: Engine
    storage: Storage
    host: Host
    progress: Progress  # what it raises unwinds the job
    checker: Checker = check.run
    job_url: str = ""  # of a page that shows the result too
    is_retry: bool = False  # an outage broke this job off, so what it measured still stands

    def host_for(self, repository: str) -> Host:
        cache, memory = self.storage.cache(repository), self.storage.memory(repository)
        return replace(self.host, cache=str(cache), memory=str(memory))
