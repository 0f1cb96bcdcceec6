"""The agents on a hand-written kernel, of either kind."""

from kernelopt.engine.agents.subject import SiteSubject
from kernelopt.engine.backends.handwritten.site import CaseSite
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.recording import Edit


class CaseSubject(SiteSubject[CaseSite, Edit]):
    def list_launches(self, candidate: Edit) -> list[tuple[KernelJob, int | None]]:
        # A rewrite's second job is the same kernel with the rewrite switched off.
        jobs = self._site.compile_jobs(candidate)[: 1 if candidate.rewrite else None]
        return [(job, None) for job in jobs]

    @property
    def start_ms(self) -> float | None:
        return (self._start and self._start.time_ms) or self._evaluator.baseline_ms(self._site)
