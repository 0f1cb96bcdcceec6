"""Starts and stops the worker processes that one target needs."""

import contextlib
import os
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelopt.engine.core.measurements import Binary
from kernelopt.engine.core.protocol import Compile, KernelJob
from kernelopt.engine.core.types import Environment
from kernelopt.engine.processes.client import Worker, stop_on_full_disk
from kernelopt.engine.processes.sandbox.exposure import gpu_devices
from kernelopt.engine.processes.sanitizer import Sanitizer
from kernelopt.engine.processes.workspace import Workspace

COMPILE_TIMEOUT_S = 60.0
CAPABILITY_WITHOUT_GPU = 90
BUSY_CORES = 2  # the runner's and the confirmer's


@dataclass(frozen=True)
class WorkerPool:
    """A worker pool has one process for each role. Each starts when it is first needed."""

    runner: Worker  # captures the model, and runs every candidate
    compiler: Worker
    confirmer: Worker  # runs gates 3 and 4, and sees nothing of the search
    sanitizer: Sanitizer
    spare: Worker  # a confirmer in waiting, for gate 4's second process

    def start_gates(self) -> None:
        """Start the gates' workers before the capture, where no search will hide their imports."""
        if gpu_devices():
            for member in (self.confirmer, self.spare, self.sanitizer):
                member.start()

    def start_compiler(self) -> None:
        """Start it early only where that saves a GPU's time or uses a spare core."""
        if gpu_devices() or len(os.sched_getaffinity(0)) > BUSY_CORES:
            self.compiler.start()

    def compile(
        self,
        jobs: Sequence[KernelJob],
        environment: Environment,
        timeout_s: float = COMPILE_TIMEOUT_S,
        *,
        drop_stragglers: bool = False,
    ) -> tuple[Binary, ...]:
        request = Compile(tuple(jobs), target_capability(environment), timeout_s, drop_stragglers)
        binaries = self.compiler.ask(request) if jobs else ()
        for binary in binaries:
            stop_on_full_disk(binary.error or "")
        if self.compiler.repair_cache("\n".join(binary.error or "" for binary in binaries)):
            return self.compiler.ask(request)
        return binaries

    def end_search(self) -> None:
        """Stop every worker but the confirmer, so that gate 4 has the GPU and cores to itself."""
        for member in (self.runner, self.compiler, self.sanitizer):
            member.close()


@contextlib.contextmanager
def open_pool(workspace: Workspace, env: dict[str, str] | None = None) -> Iterator[WorkerPool]:
    runner, compiler, confirmer, spare = (
        Worker(workspace, role, env) for role in ("run", "compile", "confirm", "confirm")
    )
    sanitizer = Sanitizer(workspace, env)
    with contextlib.ExitStack() as stack:
        # The runner ends first, since another worker may be waiting for its GPU lock.
        for member in (spare, confirmer, sanitizer, compiler, runner):
            stack.callback(member.close)
        pool = WorkerPool(runner, compiler, confirmer, sanitizer, spare)
        runner.start()
        pool.start_compiler()
        yield pool


def target_capability(environment: Environment) -> int:
    return environment.capability or CAPABILITY_WITHOUT_GPU


def fresh_seed() -> int:
    """Draw a seed. It is drawn after a candidate is frozen, so no proposer can have fitted it."""
    return secrets.randbits(48)
