"""Does one follow-up for llama_prefill win at three sequence lengths, and stay right outside them?

python -m benchmarks.models.lengths

It searches the model once, compiled with dynamic sizes. A length within the range has gate 4's
timing. A shorter and a longer one go through gate 3's comparison with float64, in a new process.
"""

import sys
from pathlib import Path

from benchmarks.models import runs
from benchmarks.rows import describe_setup, write_csv
from kernelopt.engine import optimize
from kernelopt.engine.core.measurements import Examination
from kernelopt.engine.core.protocol import ExamineModel
from kernelopt.engine.gates import model
from kernelopt.engine.processes.pool import fresh_seed

RESULTS = Path("benchmarks/results/llama-prefill-lengths.csv")
WITHIN, OUTSIDE = runs.DYNAMIC
FIGURES = ("speedup", "speedup_low", "baseline_ms", "optimized_ms")


def make_row(case, where, is_good, detail, timing=None):
    figures = {name: timing and f"{getattr(timing, name):.5g}" for name in FIGURES}
    return {"case": case, "range": where, "holds": is_good, **figures, "detail": detail}


def check_outside(job, target, changes):
    with runs.load_patched(job, target, changes) as (worker, launches):
        examination = worker.ask(ExamineModel(fresh_seed(), "model"))
    by_case = {}
    for evidence in examination.cases:  # named as in "signed inputs (int64[4, 201])"
        by_case.setdefault(evidence.case.partition(" (")[2].removesuffix(")"), []).append(evidence)
    for case, evidence in by_case.items():
        verdict = model.judge(Examination(tuple(evidence)))
        detail = f"{verdict.reason}; {len(launches.hits)} replacements ran outside the range"
        yield make_row(case, "outside", verdict.passed, detail)


def measure(arguments):
    job, directory = runs.run_of(WITHIN, arguments)
    if arguments.small:
        environment, changes = None, runs.untimed_patch(job, directory)
    else:
        result = optimize.run(job, directory, lambda text: print(text, file=sys.stderr))
        [done], environment, changes = result.targets, result.environment, directory.read_patch()
        print(f"{done.outcome}: {done.reason}")
        for case in done.cases:
            wins = bool(changes) and case.speedup_low > 1 + case.noise
            row = make_row(case.case, "within", wins, done.reason, case)
            yield row | describe_setup(environment, arguments.commit)
    if changes:
        for row in check_outside(job, runs.target_of(OUTSIDE, arguments), changes):
            yield row | describe_setup(environment, arguments.commit)


def main():
    parser = runs.parser(__doc__)
    parser.add_argument("--out", type=Path, help=f"default: {RESULTS}, or in --runs if --small")
    arguments, rows = parser.parse_args(), []
    out = arguments.out or (arguments.runs / "small-lengths.csv" if arguments.small else RESULTS)
    for row in measure(arguments):
        rows.append(row)
        write_csv(out, rows)
        print("{case}, {range} the range: holds={holds}, speedup={speedup}".format_map(row))
    return 0 if rows and all(row["holds"] for row in rows) else 3


if __name__ == "__main__":
    sys.exit(main())
