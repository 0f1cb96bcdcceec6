"""What all the stages of one target's search share."""

from dataclasses import dataclass

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.types import Environment, Settings, Target
from kernelopt.engine.processes.pool import WorkerPool, target_capability
from kernelopt.engine.processes.workspace import Workspace
from kernelopt.engine.store.journal import Journal


@dataclass(frozen=True)
class SearchContext:
    workspace: Workspace
    settings: Settings
    journal: Journal
    target: Target
    pool: WorkerPool
    environment: Environment

    @property
    def clock(self) -> Clock:
        return self.workspace.clock

    @property
    def capability(self) -> int:
        return target_capability(self.environment)

    @property
    def has_gpu(self) -> bool:
        return self.environment.gpu is not None
