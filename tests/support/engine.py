"""A small model captured by real workers, for tests that bring their own candidates."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.backends.inductor.staged import stage
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.core.protocol import CaptureModel
from kernelopt.engine.core.types import Host, Recipe, Settings, Target
from kernelopt.engine.processes.pool import WorkerPool, open_pool
from kernelopt.engine.processes.workspace import Workspace, open_workspace
from kernelopt.engine.search.context import SearchContext
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.site import Winner
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal


@dataclass
class Captured:
    workspace: Workspace
    pool: WorkerPool
    target: Target
    evaluator: Evaluator
    capture: Capture

    def site(self, region):
        return RegionSite(region, self.capture)

    def winner(self, region, plan, description="a test's candidate", below=()):
        """A winner that no gate has seen."""
        candidate = Candidate(plan, Recipe("test"), description)
        return Winner(self.site(region), candidate, None, below=tuple(map(self.site, below)))

    def stage(self, winners):
        return stage(self.evaluator, Checkout(self.workspace.root), self.capture, winners)

    def region(self, *operations):
        """The region whose kernels' names hold these words, in order."""
        [found] = [
            region
            for region in self.capture.regions
            if len(region.kernels) == len(operations)
            and all(word in name for word, name in zip(operations, region.kernels, strict=True))
        ]
        return found

    def try_plan(self, region, plan, seconds=60, rule=""):
        """The verdict that ends gates 1 and 2."""
        candidate = Candidate(plan, Recipe("test", rule), "a test's candidate")
        [(_, trial)] = self.evaluator.screen(self.site(region), [candidate], lambda: seconds)
        return trial.verdict or self.evaluator.examine(self.site(region), candidate).verdict


@contextlib.contextmanager
def captured(root: Path, target: Target):
    clock = Clock(900, lambda _: None)
    with open_workspace(root.resolve(), Host(), clock) as workspace, open_pool(workspace) as pool:
        capture = pool.runner.set_up(CaptureModel(str(workspace.root), target))
        journal = Journal(workspace.private / "journal.jsonl")
        context = SearchContext(workspace, Settings(), journal, target, pool, capture.environment)
        yield Captured(workspace, pool, target, Evaluator(context), capture)


def captured_source(root: Path, source: str):
    """The model that the source's `build` makes."""
    (root / "net.py").write_text(source)
    return captured(root, Target("net", "net.py", factory="build"))


def edited(plan, old, new):
    assert old in plan.source, plan.source
    return replace(plan, source=plan.source.replace(old, new))


def with_step(plan, **changes):
    return replace(plan, steps=(replace(plan.steps[0], **changes), *plan.steps[1:]))
