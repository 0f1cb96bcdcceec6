"""Runs the ordinary search on twenty real models, and writes a row for each model and mode.

python -m benchmarks.models
python -m benchmarks.models regnet mixer poolformer  # untuned families, in a table of their own

It goes on where it stopped: a model with a settled row is left alone, and any other resumes from
its journal. With --jobs, models compile side by side and take turns on the GPU.
"""

import csv
import statistics
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

from benchmarks.models import runs
from benchmarks.rows import describe_setup, write_csv
from kernelopt.engine import optimize
from kernelopt.engine.core.clock import OutOfTime
from kernelopt.engine.gates import performance
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.search.confirm import time_model

RESULTS = Path("benchmarks/results/real-models.csv")
UNTUNED_RESULTS = RESULTS.with_name("untuned-models.csv")
TIMES = ("baseline_ms", "optimized_ms", "eager_ms", "baseline_busy_ms")
PEAKS = ("baseline_peak_bytes", "optimized_peak_bytes", "eager_peak_bytes")


def timed_again(job, patch):
    """In a new process, after the verdict. With no patch, the candidate is one more baseline."""
    with runs.load_patched(job, job.targets[0], patch, with_second_baseline=True) as (worker, _):
        [blocks] = time_model(worker).cases
    return performance.summarize(blocks)


def figures(timing, is_improved):
    found = {column: getattr(timing, column, None) for column in (*TIMES, *PEAKS)}
    if not is_improved:
        found["optimized_ms"] = found["baseline_ms"]
        found["optimized_peak_bytes"] = found["baseline_peak_bytes"]
    found = {"speedup": timing.speedup if is_improved else 1.0, **found}
    return {key: f"{x:.5g}" if isinstance(x, float) else x for key, x in found.items()}


def unsettled(name, arguments):
    """This file marks a row that a run beside it may have spoiled. Its text is the cause."""
    return runs.run_of(name, arguments)[1].path.with_suffix(".unsettled")


def measure(name, arguments, *, shares_gpu=False):
    job, directory = runs.run_of(name, arguments, shares_gpu=shares_gpu)
    mark = unsettled(name, arguments)
    if mark.exists() and mark.read_text() == "memory":  # the journal has refusals for lack of it
        directory.clear()
        mark.write_text("cleared")
    is_resumed = directory.has_searched
    result = optimize.run(job, directory, lambda text: print(f"{name}: {text}", file=sys.stderr))
    [done], environment = result.targets, result.environment
    outcome, detail, timing = done.outcome, done.reason, None
    if outcome in ("improved", "kept") and environment.gpu:
        try:
            timing = timed_again(job, directory.read_patch() if outcome == "improved" else {})
        except (WorkerFailed, OutOfTime) as error:
            outcome, detail = "failed", f"timing it again: {error}"
    detail = detail.replace("\n", ". ")
    mark.unlink(missing_ok=True)
    lacked_memory = "memory" in done.rules | {each.verdict.rule for each in done.dropped}
    if shares_gpu and (lacked_memory or outcome == "failed" or not done.is_final):
        mark.write_text("memory" if lacked_memory else "unfinished")
    return {
        "name": name,
        "library_calls": arguments.library_calls,
        "outcome": outcome,
        **figures(timing, outcome == "improved"),
        "replacements": len(done.replacements),
        "dropped": len(done.dropped),
        "engine_s": f"{done.engine_s:.1f}",
        "search_s": done.profile and f"{done.engine_s - done.profile.compile_s:.1f}",
        **describe_setup(environment, arguments.commit),
        "detail": f"resumed; {detail}" if is_resumed else detail,
    }


def measure_all(names, arguments):
    """Yield rows as they come. A model that others may have starved or disturbed goes on alone."""
    if arguments.jobs > 1:
        with ProcessPoolExecutor(arguments.jobs, get_context("fork")) as pool:
            started = {
                pool.submit(measure, name, arguments, shares_gpu=True): name for name in names
            }
            for done in as_completed(started):
                if error := done.exception():  # the others' rows must not be lost
                    traceback.print_exception(error)
                    unsettled(started[done], arguments).write_text("unfinished")
                else:
                    yield done.result()
        names = [name for name in names if unsettled(name, arguments).exists()]
    for name in names:
        yield measure(name, arguments)


def read(path):
    if not path.exists():
        return {}
    with path.open(newline="") as file:
        return {(row["name"], row["library_calls"]): row for row in csv.DictReader(file)}


def main():
    parser = runs.parser(__doc__, runs.NAMES, runs.UNTUNED)
    parser.add_argument("--out", type=Path, help=f"default: {RESULTS}, or in --runs if --small")
    arguments = parser.parse_args()
    tables = {UNTUNED_RESULTS if name in runs.UNTUNED else RESULTS for name in arguments.names}
    if len(tables) > 1 and not (arguments.out or arguments.small):
        parser.error(
            "the untuned families have a table of their own: run them apart, or give --out"
        )
    out = arguments.out or (arguments.runs / "small.csv" if arguments.small else tables.pop())
    table, mode = read(out), arguments.library_calls
    settled = {
        name
        for (name, each), row in table.items()
        if each == mode and row["outcome"] != "failed" and not unsettled(name, arguments).exists()
    }
    order = [(name, each) for each in runs.MODES for name in (*runs.NAMES, *runs.UNTUNED)]
    for row in measure_all([name for name in arguments.names if name not in settled], arguments):
        table[row["name"], mode] = row
        blank = dict.fromkeys(row)  # an older row may lack a column
        write_csv(out, [blank | table[key] for key in order if key in table])
        print("{name}: {outcome}, {speedup}x ({detail})".format_map(row), flush=True)
    rows = {name: row for (name, each), row in table.items() if each == mode}
    kinds = {"language": runs.LANGUAGE, "vision": runs.VISION, "untuned": runs.UNTUNED}
    for kind, names in kinds.items():
        if speedups := [float(rows[name]["speedup"]) for name in names if name in rows]:
            mean, median = statistics.geometric_mean(speedups), statistics.median(speedups)
            count = f"{len(speedups)} of {len(names)} {kind} models in {out}"
            print(f"{count}; geometric mean {mean:.3f}x, median {median:.3f}x")
        if times := [float(s) for name in names if (s := rows.get(name, {}).get("search_s"))]:
            print(f"  the median search took {statistics.median(times):.0f} s beyond compiling")
    return 3 if any(row["outcome"] == "failed" for row in rows.values()) else 0


if __name__ == "__main__":
    sys.exit(main())
