"""Does the comparison with a base find slowdowns at their lines, and invent none?

python -m benchmarks.comparison [seeded] [three-percent] [equal] [loaded] [--jobs N]

Each comparison runs in new processes, and adds a row. It goes on where it stopped. Several jobs
share the compiler's cache, as the pull requests on one runner do, and take turns on the GPU.
"""

import argparse
import contextlib
import csv
import itertools
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from unittest import mock

from benchmarks.comparison import changes
from benchmarks.rows import add_commit_flag, describe_setup, write_csv
from kernelopt.engine import optimize
from kernelopt.engine.config import parse_duration
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.comparison import Base
from kernelopt.engine.core.types import Host, Job, Settings, Target
from kernelopt.engine.store.rundir import RunDirectory

RESULTS = Path("benchmarks/results/comparison.csv")
PRETEND_GPU = Path(__file__).parents[2] / "tests/support/pretend_gpu.py"
SUITES = {
    "seeded": changes.SEEDED,
    "three-percent": 20 * (changes.THREE_PERCENT,),
    "equal": tuple(map(changes.make_equal_work, range(100))),
    "loaded": tuple(map(changes.make_equal_work, range(100, 110))),
}
LOAD = """
import torch
device, side = ("cuda", 8192) if torch.cuda.is_available() else ("cpu", 8)
x = torch.randn(side, side, device=device)
print(flush=True)
while True:
    (x @ x).sum().item()
"""


@contextlib.contextmanager
def other_load(python):
    with subprocess.Popen([python or sys.executable, "-c", LOAD], stdout=subprocess.PIPE) as load:
        try:
            load.stdout.readline()
            yield
        finally:
            load.kill()


def measure(suite, index, arguments):
    change = SUITES[suite][index]
    *texts, expected = change.apply()
    factory = "build_small" if arguments.small else change.factory
    name, is_training = f"{change.file}:{factory}", change.file == "gpt2.py"
    target = Target(name, change.file, factory=factory, train=is_training)
    stages = []

    class NotingClock(Clock):  # a run's own clock leaves out its waits for the GPU
        def say(self, doing):
            stages.append((doing, self.elapsed_s))

    with tempfile.TemporaryDirectory() as folder:
        base, head, run = (Path(folder, name) for name in ("base", "head", "run"))
        for root, text in zip((base, head), texts, strict=True):
            root.mkdir()
            if arguments.small and suite != "seeded":  # its clock counts launches
                text += PRETEND_GPU.read_text()
            (root / change.file).write_text(text)
        host = Host(arguments.python, gpu_lock=arguments.lock)
        job = Job(
            *(str(head), (target,), Settings(arguments.budget), host),
            base=Base(str(base), "base"),
            searches=False,
        )
        with mock.patch.object(optimize, "Clock", NotingClock):
            done = optimize.run(job, RunDirectory(run), lambda _: None)
    stages.append(("done", done.engine_s))
    [result] = done.targets
    found, first = result.comparison, next(iter(result.comparison.causes), None)
    spans = [(text, end - start) for (text, start), (_, end) in itertools.pairwise(stages)]
    return {
        "suite": suite,
        "index": index,
        "workload": name,
        "kind": change.kind,
        "verdict": found.verdict,
        "doubt": found.doubt,
        "ratio": found.ratio and f"{found.ratio:.4f}",
        "timed": int(found.ratio_low is not None),
        "expected_line": expected,
        "first_line": first and first.source,
        "first_kind": first and first.kind,
        "head_s": f"{sum(s for text, s in spans if text.startswith('compiling the head')):.1f}",
        "base_s": f"{sum(s for text, s in spans if text.startswith('compiling the base')):.1f}",
        "rest_s": f"{sum(s for text, s in spans if not text.startswith('compiling')):.1f}",
        **describe_setup(done.environment, arguments.commit),
        "reason": found.reason,
    }


def summarize(suite, rows):
    def count(*verdicts):
        return sum(row["verdict"] in verdicts for row in rows)

    text = f"{count('slower')} slower, {count('faster')} faster, {count('undecided')} undecided"
    if suite == "seeded":
        right = sum(row["first_line"] == row["expected_line"] for row in rows)
        text += f"; {right} have the right line first"
    timed = sum(int(row["timed"]) for row in rows)
    rest_s = statistics.median(float(row["rest_s"]) for row in rows)
    done = f"{len(rows)} of {len(SUITES[suite])} run, {timed} timed"
    return f"{suite}: {done}: {text}; a median of {rest_s:.0f} s beyond the two compiles"


def run_suites(suites, rows, pool, arguments):
    """Add the rows that these suites lack, and save them as they come."""
    done = {(row["suite"], int(row["index"])) for row in rows}
    wanted = ((it, index) for it in suites for index in range(len(SUITES[it]))[: arguments.first])
    futures = [pool.submit(measure, *key, arguments) for key in wanted if key not in done]
    for future in as_completed(futures):
        rows.append(future.result())
        print(*rows[-1].values(), sep=", ", flush=True)
        rows.sort(key=lambda row: ([*SUITES].index(row["suite"]), int(row["index"])))
        write_csv(arguments.out, rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("suites", nargs="*", default=list(SUITES), metavar="SUITE")
    add("--first", type=int, metavar="N", help="run only so many comparisons of each suite")
    add("--jobs", type=int, default=1, metavar="N", help="how many comparisons to run at once")
    add("--lock", metavar="FILE", help="the GPU's lock, if other runs share it too")
    add("--out", type=Path, help=f"default: {RESULTS}, or under kernelopt-runs/ if --small")
    add("--budget", type=parse_duration, default="8m", help="for each comparison")
    add("--python", help="an interpreter with torch")
    add_commit_flag(parser)
    add("--small", action="store_true", help="rehearse without a GPU; its times are made up")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(SUITES)}")
    default = Path("kernelopt-runs/comparison.csv") if arguments.small else RESULTS
    out = arguments.out = arguments.out or default
    out.parent.mkdir(parents=True, exist_ok=True)
    rows = [*csv.DictReader(out.read_text().splitlines(keepends=True))] if out.exists() else []
    # Other work kept these from being timed at all, so they are due again.
    rows = [row for row in rows if row["doubt"] != "shared" or row["suite"] == "loaded"]
    with tempfile.NamedTemporaryFile() as lock, ProcessPoolExecutor(arguments.jobs) as pool:
        arguments.lock = arguments.lock or (lock.name if arguments.jobs > 1 else None)
        run_suites([it for it in arguments.suites if it != "loaded"], rows, pool, arguments)
        if "loaded" in arguments.suites:  # last, since its load heeds no lock
            with other_load(arguments.python):
                run_suites(["loaded"], rows, pool, arguments)
    for suite in arguments.suites:
        if ours := [row for row in rows if row["suite"] == suite]:
            print(summarize(suite, ours), flush=True)


if __name__ == "__main__":
    main()
