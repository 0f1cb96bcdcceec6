"""Runs finalists under compute-sanitizer, on machines where that works."""

import re
import shutil
from dataclasses import replace
from functools import cached_property

from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.plan import LaunchPlan
from kernelopt.engine.core.protocol import Request, SanitizePlan
from kernelopt.engine.core.types import Verdict
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.workspace import Workspace

TIMEOUT_S = 90.0
PROBE = SanitizePlan(LaunchPlan("", ()), buffers=(("float32", 1),), pointers=(), sizes=())


class Sanitizer:
    """A sanitizer catches what canaries cannot: an out-of-bounds read whose value is unused."""

    def __init__(self, workspace: Workspace, env: dict[str, str] | None = None) -> None:
        self._tool = tool = None if workspace.host.image else shutil.which("compute-sanitizer")
        # Without the caching allocator, every tensor is an allocation of its own exact size.
        env = {**(env or {}), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        wrapper = (tool or "", "--tool=memcheck", "--report-api-errors=no", "--print-limit=1")
        self._worker = Worker(workspace, env=env, wrapper=(*wrapper, "--show-backtrace=no"))

    def start(self) -> None:
        if self._tool:
            self._worker.start()

    def close(self) -> None:
        self._worker.close()

    def confirm_ahead(self, request: Request[None]) -> None:
        """Run a kernel while the rest of gate 2 does, for `confirm` to take the outcome."""
        if self._tool and self._works:
            self._worker.ask_ahead(request, TIMEOUT_S)

    def confirm(self, verdict: Verdict, request: Request[None]) -> Verdict:
        """Run a kernel that passed gate 2. Return its verdict with the finding, or a refusal."""
        if not self._tool or not self._works:
            cause = "it does not work on this machine" if self._tool else "it was not found"
            return replace(verdict, reason=f"{verdict.reason}; compute-sanitizer not run: {cause}")
        try:
            self._worker.ask(request, TIMEOUT_S)
        except WorkerFailed as failure:
            finding = re.search(r"=+ ((?:Invalid|Misaligned) .*)", self._worker.output())
            if finding:
                return failed("correctness", "bounds", f"compute-sanitizer reports: {finding[1]}")
            return failed("correctness", failure.kind, f"under compute-sanitizer, {failure}")
        return replace(verdict, reason=f"{verdict.reason}; clean under compute-sanitizer")

    @cached_property
    def _works(self) -> bool:
        with ignoring("using compute-sanitizer", WorkerFailed):
            self._worker.ask(PROBE, TIMEOUT_S)
            return True
        return False
