"""Runs finalists under compute-sanitizer, on machines where that works."""

import re
import shutil
from dataclasses import replace

from kernelopt.engine.core.plan import LaunchPlan
from kernelopt.engine.core.protocol import Request, SanitizePlan
from kernelopt.engine.core.types import Verdict
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.workspace import Workspace

TIMEOUT_S = 90.0
PROBE = SanitizePlan(LaunchPlan("", ()), buffers=(("float32", 1),), pointers=(), sizes=())


class Sanitizer:
    """It sees what canaries cannot: a read out of bounds whose value is thrown away."""

    def __init__(self, workspace: Workspace, env: dict[str, str] | None = None) -> None:
        tool = None if workspace.host.image else shutil.which("compute-sanitizer")
        self._unavailable = None if tool else "it was not found"
        self._is_probed = False
        # Without the caching allocator, every tensor is an allocation of its own exact size.
        env = {**(env or {}), "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        wrapper = (tool or "", "--tool=memcheck", "--report-api-errors=no", "--print-limit=1")
        self._worker = Worker(workspace, env=env, wrapper=(*wrapper, "--show-backtrace=no"))

    def start(self) -> None:
        if not self._unavailable:
            self._worker.start()

    def close(self) -> None:
        self._worker.close()

    def confirm(self, verdict: Verdict, request: Request[None]) -> Verdict:
        """A pass of gate 2 with the sanitizer's finding added, or else a refusal."""
        if not self._works():
            return replace(
                verdict, reason=f"{verdict.reason}; compute-sanitizer not run: {self._unavailable}"
            )
        try:
            self._worker.ask(request, TIMEOUT_S)
        except WorkerFailed as failure:
            finding = re.search(r"=+ ((?:Invalid|Misaligned) .*)", self._worker.output())
            if finding:
                return failed("correctness", "bounds", f"compute-sanitizer reports: {finding[1]}")
            return failed("correctness", failure.kind, f"under compute-sanitizer, {failure}")
        return replace(verdict, reason=f"{verdict.reason}; clean under compute-sanitizer")

    def _works(self) -> bool:
        if not self._unavailable and not self._is_probed:
            self._is_probed = True
            try:
                self._worker.ask(PROBE, TIMEOUT_S)
            except WorkerFailed:
                self._unavailable = "it does not work on this machine"
        return not self._unavailable
