"""Is gate 4 honest? Identical models, a planted 10% gain, and a GPU that something else is using.

    python -m benchmarks.gates.timing OUT.csv

It needs an otherwise idle GPU.
"""

import contextlib
import subprocess
import sys
from collections import Counter

from benchmarks.gates import rig as rigs
from benchmarks.rows import describe_setup, write_csv
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.protocol import Describe, LoadCandidate, LoadReference
from kernelopt.engine.core.types import Settings
from kernelopt.engine.processes.client import Worker
from kernelopt.engine.search.confirm import judge_speed, time_model

# Each with its share of the trials. The shortest calls are the noisiest.
IDENTICAL = {"launch_bound": 1 / 2, "memory_bound": 1 / 3, "with_matmul": 1 / 6}

LOAD = """
import sys, torch
x = torch.randn(4096, 4096, device="cuda")
torch.mm(x, x).sum().item()
print("ready", flush=True)
sys.stdin.readline()
while True:
    torch.mm(x, x).sum().item()
"""


def trials(experiment, model, worker, count):
    clock, min_speedup = Clock(rigs.DAY_S, lambda _: None), Settings().min_speedup
    for _ in range(count):
        verdict, [case] = judge_speed(lambda: time_model(worker), worker.close, clock, min_speedup)
        yield {
            "experiment": experiment,
            "model": model,
            "status": verdict.status,
            "rule": verdict.rule,
            "baseline_ms": f"{case.baseline_ms:.4f}",
            **{name: f"{getattr(case, name):.4f}" for name in ("speedup", "speedup_low", "noise")},
        }


def main():
    parser = rigs.build_parser(__doc__)
    parser.add_argument("--identical", type=int, default=300)
    parser.add_argument("--planted", type=int, default=20)
    parser.add_argument("--loaded", type=int, default=12)
    arguments = parser.parse_args()
    rows, file = [], str(rigs.HERE / "timed.py")
    with contextlib.ExitStack() as stack:
        workspace, pool = stack.enter_context(rigs.workers())
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        load = stack.enter_context(subprocess.Popen([sys.executable, "-c", LOAD], **pipes))
        stack.callback(load.kill)
        workers = {name: Worker(workspace) for name in IDENTICAL}
        for worker in workers.values():
            stack.callback(worker.close)
            worker.start()
        load.stdout.readline()
        pool.runner.set_up(LoadReference(file, train=False))
        pool.runner.set_up(LoadCandidate(file))
        rows += trials("planted", "ten_elevenths", pool.runner, arguments.planted)
        for name, worker in workers.items():
            worker.set_up(rigs.load_unchanged(name))
            rows += trials("identical", name, worker, round(IDENTICAL[name] * arguments.identical))
        load.stdin.close()
        for name, worker in workers.items():
            rows += trials("loaded", name, worker, round(IDENTICAL[name] * arguments.loaded))
        setup = describe_setup(pool.runner.ask(Describe()), arguments.commit)
    write_csv(arguments.out, [row | setup for row in rows])
    print(Counter((row["experiment"], row["status"], row["rule"]) for row in rows))


if __name__ == "__main__":
    main()
