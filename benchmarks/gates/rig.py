"""What the gate benchmarks share: a captured model, the product's own gates, and a CSV file."""

import contextlib
import csv
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.protocol import CaptureModel, ExamineModel
from kernelopt.engine.core.types import Host, Target
from kernelopt.engine.gates import model
from kernelopt.engine.processes.pool import WorkerPool, fresh_seed, open_pool
from kernelopt.engine.processes.workspace import Workspace, open_workspace
from kernelopt.engine.search.evaluate import Evaluator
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

    @property
    def kernels(self):
        return [region for region in self.evaluator.capture.regions if len(region.kernels) == 1]

    def first_gates(self, region, candidate):
        """The trial that ended gates 1 and 2."""
        [(_, trial)] = self.evaluator.screen(region, [candidate], lambda: DAY_S)
        return trial if trial.verdict else self.evaluator.examine(region, candidate)

    def model_gate(self, winners):
        checkout, capture = Checkout(self.workspace.root), self.evaluator.capture
        staged = patch.stage(self.workspace, checkout, self.target, capture, winners)
        launches = self.pool.confirmer.ask(staged.request)
        examination = self.pool.confirmer.ask(ExamineModel(fresh_seed(), "model"))
        return model.judge_patched(launches, staged.files, examination)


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
        journal = Journal(workspace.private / "journal.jsonl")
        yield Rig(workspace, pool, target, Evaluator(target.name, capture, pool, journal))


def config_of(plan):
    settings = [{**step.constants, "num_warps": step.options["num_warps"]} for step in plan.steps]
    return " ".join(f"{name}={value}" for each in settings for name, value in each.items())


def in_parallel(function, jobs, processes):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the jobs already fill the cores
    with ProcessPoolExecutor(processes) as pool:
        return [row for rows in pool.map(function, *zip(*jobs, strict=True)) for row in rows]


def write_csv(path, rows):
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0].keys(), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
