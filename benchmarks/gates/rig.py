"""What the gate benchmarks share: a captured model, and the product's own gates."""

import argparse
import contextlib
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.rows import add_commit_flag
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.backends.inductor.staged import stage
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.protocol import CaptureModel, LoadPatched
from kernelopt.engine.core.types import Host, Settings, Target
from kernelopt.engine.processes.pool import WorkerPool, open_pool
from kernelopt.engine.processes.workspace import Workspace, open_workspace
from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.engine.search.context import SearchContext
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal

HERE = Path(__file__).resolve().parent
DTYPES = ("float32", "float16", "bfloat16")
DAY_S = 86400


@dataclass
class Rig:
    workspace: Workspace
    pool: WorkerPool
    target: Target
    evaluator: Evaluator
    capture: Capture

    @property
    def kernels(self):
        return [region for region in self.capture.regions if len(region.kernels) == 1]

    def site(self, region):
        return RegionSite(region, self.capture)

    def first_gates(self, region, candidate):
        """Return the trial that ended gates 1 and 2."""
        [(_, trial)] = self.evaluator.screen(self.site(region), [candidate])
        return trial if trial.verdict else self.evaluator.examine(self.site(region), candidate)

    def model_gate(self, winners):
        checkout = Checkout(self.workspace.root)
        return stage(self.evaluator, checkout, self.capture, winners).check_model()


def build_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("out")
    add_commit_flag(parser)
    return parser


def load_unchanged(factory):
    """With no replacements to apply, the candidate is a third compile of the same model."""
    target = Target(factory, "timed.py", factory=factory)
    return LoadPatched(str(HERE), target, str(HERE / FOLDER))


@contextlib.contextmanager
def workers():
    with (
        open_workspace(HERE, Host(), Clock(DAY_S, lambda _: None)) as space,
        open_pool(space) as pool,
    ):
        yield space, pool


@contextlib.contextmanager
def captured(factory):
    target = Target(f"zoo.py:{factory}", "zoo.py", factory=factory)
    with workers() as (workspace, pool):
        pool.sanitizer.start()
        capture = pool.runner.set_up(CaptureModel(str(HERE), target))
        if capture.too_large:
            raise SystemExit(f"This benchmark needs a GPU: {capture.too_large}.")
        journal = Journal(workspace.private / "journal.jsonl")
        context = SearchContext(workspace, Settings(), journal, target, pool, capture.environment)
        yield Rig(workspace, pool, target, Evaluator(context), capture)


def config_of(plan):
    settings = [{**step.constants, "num_warps": step.options["num_warps"]} for step in plan.steps]
    return " ".join(f"{name}={value}" for each in settings for name, value in each.items())


def in_parallel(function, jobs, processes):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the jobs already fill the cores
    with ProcessPoolExecutor(processes) as pool:
        return [row for rows in pool.map(function, *zip(*jobs, strict=True)) for row in rows]
