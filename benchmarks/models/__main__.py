"""Runs the ordinary search on twenty real models, and writes a row for each model and mode.

python -m benchmarks.models

It goes on where it stopped: a model with a row is left alone, unless that row is a failure.
With --jobs, models compile side by side and take turns on the GPU.
"""

import csv
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

from benchmarks.gates.rig import write_csv
from benchmarks.models import runs
from kernelopt.engine import optimize
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.core.protocol import LoadPatched
from kernelopt.engine.gates import performance
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.engine.search.confirm import time_model

RESULTS = Path("benchmarks/results/real-models.csv")
TIMES = ("baseline_ms", "optimized_ms", "eager_ms", "baseline_busy_ms")
PEAKS = ("baseline_peak_bytes", "optimized_peak_bytes", "eager_peak_bytes")


def timed_again(job, patch):
    """In a new process, after the verdict. With no patch, the candidate is one more baseline."""
    with runs.workspace_for(job) as workspace:
        root, worker = runs.patched_copy(workspace, patch), Worker(workspace, "confirm")
        try:
            worker.ask(LoadPatched(str(root), job.targets[0], str(root / FOLDER)))
            [blocks] = time_model(worker).cases
        finally:
            worker.close()
    return performance.summarize(blocks)


def figures(timing, is_improved):
    found = {column: getattr(timing, column, None) for column in (*TIMES, *PEAKS)}
    if not is_improved:
        found["optimized_ms"] = found["baseline_ms"]
        found["optimized_peak_bytes"] = found["baseline_peak_bytes"]
    found = {"speedup": timing.speedup if is_improved else 1.0, **found}
    return {key: f"{x:.5g}" if isinstance(x, float) else x for key, x in found.items()}


def measure(name, arguments, *, shares_gpu=False):
    """Its row, and whether a run beside it may have spoiled that."""
    job, directory = runs.run_of(name, arguments, shares_gpu=shares_gpu)
    result = optimize.run(job, directory, lambda text: print(f"{name}: {text}", file=sys.stderr))
    [done], environment = result.targets, result.environment
    outcome, detail, timing = done.outcome, done.reason, None
    if outcome in ("improved", "kept") and environment.gpu:
        try:
            timing = timed_again(job, directory.read_patch() if outcome == "improved" else {})
        except (WorkerFailed, OutOfTime) as error:
            outcome, detail = "failed", f"timing it again: {error}"
    row = {
        "name": name,
        "library_calls": arguments.library_calls,
        "outcome": outcome,
        **figures(timing, outcome == "improved"),
        "replacements": len(done.replacements),
        "dropped": len(done.dropped),
        "engine_s": f"{result.engine_s:.1f}",
        "gpu": environment and environment.gpu,
        "torch": environment and environment.torch,
        "commit": arguments.commit or subprocess.getoutput("git rev-parse --short HEAD"),
        "detail": detail,
    }
    is_unfinished = outcome == "failed" or not done.is_final
    return row, is_unfinished or bool(done.rules & {"memory", "noise", "shared"})


def measure_all(names, arguments):
    """A model that others may have starved of memory or time, or disturbed, runs again alone."""
    alone = names
    if arguments.jobs > 1:
        alone = []
        with ProcessPoolExecutor(arguments.jobs, get_context("fork")) as pool:
            started = [pool.submit(measure, name, arguments, shares_gpu=True) for name in names]
            for done in as_completed(started):
                row, is_spoiled = done.result()
                if is_spoiled:
                    shutil.rmtree(runs.run_of(row["name"], arguments)[1].path)
                    alone.append(row["name"])
                else:
                    yield row
    for name in alone:
        yield measure(name, arguments)[0]


def read(path):
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        return {(row["name"], row["library_calls"]): row for row in csv.DictReader(file)}


def main():
    parser = runs.parser(__doc__, runs.NAMES)
    parser.add_argument("--out", type=Path, help=f"default: {RESULTS}, or in --runs if --small")
    parser.add_argument("--commit", help="kernelopt's, where git cannot tell")
    parser.add_argument("--jobs", type=int, default=1, help="models at once")
    arguments = parser.parse_args()
    out = arguments.out or (arguments.runs / "small.csv" if arguments.small else RESULTS)
    table, mode = read(out), arguments.library_calls
    finished = {key for key, row in table.items() if row["outcome"] != "failed"}
    order = [(name, each) for each in runs.MODES for name in runs.NAMES]
    for row in measure_all([n for n in arguments.names if (n, mode) not in finished], arguments):
        table[row["name"], mode] = row
        write_csv(out, [table[key] for key in order if key in table])
    rows = {name: row for (name, each), row in table.items() if each == mode}
    for name in arguments.names:
        print("{name}: {outcome}, {speedup}x ({detail})".format_map(rows[name]), flush=True)
    for kind, names in (("language models", runs.LANGUAGE), ("models", runs.NAMES)):
        if speedups := [float(rows[name]["speedup"]) for name in names if name in rows]:
            mean, median = statistics.geometric_mean(speedups), statistics.median(speedups)
            count = f"{len(speedups)} of {len(names)} {kind} in {out}"
            print(f"{count}; geometric mean {mean:.3f}x, median {median:.3f}x")
    return 3 if any(row["outcome"] == "failed" for row in rows.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
