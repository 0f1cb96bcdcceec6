"""A model with a replacement folder, as gates 3 and 4 load, examine and time it."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.backends.inductor.site import RegionWinner
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.measurements import Capture, Timings
from kernelopt.engine.core.protocol import ExamineModel, KernelJob, LoadPatched, SwapPatch
from kernelopt.engine.core.types import CaseTiming, Verdict
from kernelopt.engine.gates import model, performance
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.pool import COMPILE_TIMEOUT_S, fresh_seed
from kernelopt.engine.replacements.folders import entries_in, records_in, rewrites_in
from kernelopt.engine.search.confirm import time_model
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.staged import Staged
from kernelopt.engine.store.checkout import Checkout

# A site of the model with its candidate, by the name of their entry in the folder.
Choices = Mapping[str, tuple[Any, Any]]


class StagedModel(Staged):
    def __init__(
        self,
        evaluator: Evaluator,
        files: Choices,
        checkout: Checkout,
        request: LoadPatched,
    ) -> None:
        super().__init__(evaluator, [*files.values()], checkout)
        self.files, self.request = files, request

    @property
    def _capture(self) -> Capture:
        capture: Capture = next(site.capture for site, _ in self.files.values())
        return capture

    def load_ahead(self) -> None:
        """Compile the model for gates 3 and 4 now, twice if gate 4 may want a second process."""
        self.request = replace(self.request, with_second_baseline=True)
        self._worker.ask_ahead(self.request)
        if performance.may_be_launch_bound(self._capture):
            self._context.pool.spare.ask_ahead(self.request)

    def check_model(self) -> Verdict:
        """Run gate 3, while the second process that gate 4 may want compiles beside this one."""
        context, capture = self._context, self._capture
        if context.has_gpu and not self.request.with_second_baseline:  # or it was loaded ahead
            self.request = replace(self.request, with_second_baseline=True)
            if context.pool.compiler.is_started:  # after a bisection, all are compiled already
                self.compile_files()
            may_overlap = capture.may_share_gpu or context.workspace.host.gpu_lock
            if (
                may_overlap
                and performance.may_be_launch_bound(capture)
                and not context.target.commands
            ):
                context.pool.end_search()
                context.pool.spare.ask_ahead(self.request)
        return super().check_model()

    def compile_files(self) -> None:
        """Fill Triton's cache on all cores, or the confirmer would compile one kernel at a time.

        The search's binaries do not serve, since their keys hold each function's line number.
        """
        folder = Path(self.request.folder)
        jobs = [
            KernelJob(step, path=str(folder / entry.file), is_stored=True)
            for entry in entries_in(self.checkout, patch.folder_of(self._capture))
            if entry.name in self.files
            for step in entry.plan.steps
        ]
        with ignoring("compiling the folder's kernels ahead", WorkerFailed):
            self._evaluator.compile([jobs], COMPILE_TIMEOUT_S, drop_stragglers=False)

    def restart(self) -> None:
        if self._context.pool.spare.wait_until_idle():
            self._worker.take_over(self._context.pool.spare)
        else:
            self._worker.close()
        self.load()

    def load(self, *, swap: bool = False) -> None:
        self._context.pool.end_search()
        request = SwapPatch(self.request.folder) if swap else self.request
        self._launches = self._worker.ask(request)

    def judge_loaded(self) -> Verdict:
        self.examinations.append(self._worker.ask(ExamineModel(fresh_seed(), "model")))
        return model.judge_patched(self._launches, self.files, self.examinations[-1])

    def time(self) -> Timings:
        self._context.pool.spare.wait_until_idle()  # nothing else may run while the call is timed
        return time_model(self._worker)

    def peak_bytes(self, cases: Sequence[CaseTiming]) -> int:
        return int(max(site.capture.peak_bytes for site, _ in self.files.values()))


def stage(
    evaluator: Evaluator,
    checkout: Checkout,
    capture: Capture,
    winners: Sequence[RegionWinner],
    baseline: Checkout | None = None,  # where that is not the checkout itself
) -> StagedModel:
    """Lay the checkout out with the winners' patch on top."""
    patched = checkout.patched(patch.build(checkout, evaluator.context.target, capture, winners))
    choices = {patch.entry_name(winner): (winner.site, winner.candidate) for winner in winners}
    return lay_out(evaluator, baseline or checkout, patched, capture, choices)


def lay_out(
    evaluator: Evaluator, before: Checkout, patched: Checkout, capture: Capture, choices: Choices
) -> StagedModel:
    target, folder = evaluator.context.target, patch.folder_of(capture)
    place = Path(tempfile.mkdtemp(dir=evaluator.context.workspace.staged))
    root = patched.lay_out(place / "patched", [target.path, capture.module_path])
    previous = None
    if records_in(before, folder):  # the baseline is what the user has today
        previous = str(before.lay_out(place / "before", [capture.module_path]) / folder)
    adds_rewrites = rewrites_in(patched, folder) != rewrites_in(before, folder)
    request = LoadPatched(str(root), target, str(root / folder), previous, adds_rewrites)
    return StagedModel(evaluator, choices, patched, request)
