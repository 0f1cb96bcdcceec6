"""Describes the machine that runs a job: its storage, its sandbox and its interpreter."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelopt.bot.pipeline import confinement
from kernelopt.bot.pipeline.storage import Storage
from kernelopt.engine.core.types import Host


@dataclass(frozen=True)
class Machine:
    """A machine is what a job is given to run on."""

    storage: Storage
    host: Host
    progress: Callable[[str], None]  # it may raise, to end the job
    job_url: str = ""  # of a page that shows the result too
    is_retry: bool = False  # an outage broke this job off, so what it measured still stands

    def host_for(self, repository: str) -> Host:
        cache, memory = self.storage.cache(repository), self.storage.tuning_cache(repository)
        return replace(self.host, cache=str(cache), memory=str(memory))

    def host_for_fork(self) -> Host | None:
        """Return None if a fork may not run on this machine."""
        # Compiled code in a cache is run by later jobs, so a fork's is thrown away. Nor may a
        # fork leave lessons for later prompts, or see the kernels of other branches, or data.
        (cache := self.storage.scratch / "cache").mkdir(exist_ok=True)
        memory = self.storage.scratch / "own"
        withheld = tuple(folder.path for folder in self.host.data)
        host = replace(self.host, cache=str(cache), memory=str(memory), data=(), withheld=withheld)
        return confinement.resolve_for_fork(host)
