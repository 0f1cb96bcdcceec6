"""The worker processes that one target needs."""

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
class Crew:
    runner: Worker  # captures the model, and runs every candidate
    compiler: Worker
    confirmer: Worker  # sees nothing of the search
    sanitizer: Sanitizer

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
        """Gate 4 needs the GPU and the cores to itself."""
        for member in (self.runner, self.compiler, self.sanitizer):
            member.close()


@contextlib.contextmanager
def hire(workspace: Workspace, env: dict[str, str] | None = None) -> Iterator[Crew]:
    runner, compiler, confirmer = (
        Worker(workspace, role, env) for role in ("run", "compile", "confirm")
    )
    sanitizer = Sanitizer(workspace, env)
    with contextlib.ExitStack() as stack:
        for member in (runner, compiler, confirmer, sanitizer):
            stack.callback(member.close)
        runner.start()
        if _compiler_starts_early():
            compiler.start()
        yield Crew(runner, compiler, confirmer, sanitizer)


def _compiler_starts_early() -> bool:
    """Many runs end before they compile anything. Only a GPU's time or a spare core is worth it."""
    return bool(gpu_devices()) or len(os.sched_getaffinity(0)) > BUSY_CORES


def target_capability(environment: Environment) -> int:
    return environment.capability or CAPABILITY_WITHOUT_GPU


def fresh_seed() -> int:
    """Drawn after a candidate is frozen, so that no proposer can have fitted it."""
    return secrets.randbits(48)
