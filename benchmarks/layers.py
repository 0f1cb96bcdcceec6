"""How much longer does the search take for ten times the layers?

python -m benchmarks.layers --out OUT.csv

It searches a stack of bf16 MLP blocks at two depths, each from empty caches.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

from benchmarks.rows import add_commit_flag, write_csv
from kernelopt.engine import optimize
from kernelopt.engine.core.types import Host, Job, Settings, Target
from kernelopt.engine.store.journal import Journal
from kernelopt.engine.store.rundir import RunDirectory

MODEL = """
import torch
from torch import nn

class Block(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)

def build():
    width, wide = {width}, 4 * {width}
    blocks = [
        Block(nn.LayerNorm(width), nn.Linear(width, wide), nn.GELU(), nn.Linear(wide, width))
        for _ in range({layers})
    ]
    return nn.Sequential(*blocks).bfloat16(), (torch.randn({rows}, width).bfloat16(),)
"""


class SearchIsOver(Exception):
    pass


class Stopwatch:
    """The search runs from its first message to gate 3's, or else to the end of the run."""

    def __init__(self):
        self.began, self.ended = None, None

    def hear(self, message):
        if message.startswith("searching"):
            self.began = self.began or time.monotonic()
        elif message.endswith("(gate 3)"):
            self.ended = time.monotonic()
            raise SearchIsOver

    def search_s(self):
        if self.began is None:
            raise SystemExit("nothing was searched, so there is nothing to compare")
        return (self.ended or time.monotonic()) - self.began


def measure(layers, width, rows):
    with tempfile.TemporaryDirectory() as folder:
        root, run, stopwatch = Path(folder, "model"), RunDirectory(Path(folder, "run")), Stopwatch()
        root.mkdir()
        run.path.mkdir()
        (root / "model.py").write_text(MODEL.format(layers=layers, width=width, rows=rows))
        host = Host(cache=f"{folder}/cache", memory=f"{folder}/memory")
        job = Job(str(root), (Target("stack", "model.py", factory="build"),), Settings(), host)
        with contextlib.suppress(SearchIsOver):
            optimize.run(job, run, stopwatch.hear)
        seconds, trials = stopwatch.search_s(), Journal(run.journal).trials_of("stack")
    print(f"{layers} layers: {len(trials)} trials, {seconds:.1f} s of search", flush=True)
    machine = next(iter(trials.values())).machine
    row = {"layers": layers, "trials": len(trials), "search_s": round(seconds, 1)}
    return row | {"machine": machine}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8, help="of the shallow model")
    parser.add_argument("--small", action="store_true", help="sizes that run without a GPU")
    parser.add_argument("--out", help="a CSV file for the two rows")
    add_commit_flag(parser)
    arguments = parser.parse_args()
    width, rows = (16, 8) if arguments.small else (256, 65536)
    shallow, deep = (measure(times * arguments.layers, width, rows) for times in (1, 10))
    print(f"ten times the layers: {deep['search_s'] / shallow['search_s']:.2f} times the search")
    if arguments.out:
        write_csv(arguments.out, [row | {"commit": arguments.commit} for row in (shallow, deep)])


if __name__ == "__main__":
    main()
