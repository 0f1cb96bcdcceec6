"""Do identical compiles of a launch-bound model differ lastingly in speed?

    python -m benchmarks.gates.offsets OUT.csv

Each new process compiles the model three times, and gate 4 judges the third copy.
"""

import contextlib
import statistics

from benchmarks.gates import rig as rigs
from benchmarks.rows import describe_setup, write_csv
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.protocol import Describe
from kernelopt.engine.core.types import Host, Settings
from kernelopt.engine.gates import performance
from kernelopt.engine.processes.client import Worker
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.search.confirm import time_model


def trial(workspace, commit):
    with contextlib.closing(Worker(workspace)) as worker:
        worker.ask(rigs.load_unchanged("deep_and_small"))
        timings = time_model(worker, times_only=True)
        environment = worker.ask(Describe())
    verdict, [blocks] = performance.judge(timings, Settings().min_speedup), timings.cases

    def over_the_first(times):
        ratios = (first / other for first, other in zip(blocks.baseline, times, strict=True))
        return f"{statistics.median(ratios):.4f}"

    return {
        "status": verdict.status,
        "rule": verdict.rule,
        "blocks": len(blocks.baseline),
        "baseline_ms": f"{statistics.median(blocks.baseline):.4f}",
        "second_speedup": over_the_first(blocks.second_baseline),
        "third_speedup": over_the_first(blocks.candidate),
        **describe_setup(environment, commit),
    }


def main():
    parser = rigs.build_parser(__doc__)
    parser.add_argument("--processes", type=int, default=12)
    arguments = parser.parse_args()
    rows = []
    with open_workspace(rigs.HERE, Host(), Clock(rigs.DAY_S, lambda _: None)) as workspace:
        for _ in range(arguments.processes):
            rows.append(trial(workspace, arguments.commit))
            write_csv(arguments.out, rows)


if __name__ == "__main__":
    main()
