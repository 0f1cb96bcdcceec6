"""Do the gates catch mistakes? Mutants of real Inductor kernels, through gates 1 and 2.

    python -m benchmarks.gates.mutants OUT.csv --count 10000

Kinds of mutation take turns. Once every mutant has been tried, they come round again under other
launch configs. A survivor that compiles to the original's binary is marked so; any other needs
a reader, and makes the exit code 1.
"""

import itertools
import random
from collections import Counter
from dataclasses import replace

from benchmarks.gates import mutations
from benchmarks.gates import rig as rigs
from benchmarks.rows import describe_setup, write_csv
from kernelopt.engine.backends.inductor.proposers.configs import Space
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.core.protocol import KernelJob
from kernelopt.engine.core.types import Recipe


def schedule(rig, dtype):
    """An endless, seeded stream of (region, original plan, mutant)."""
    chance = random.Random(dtype)
    every = [(r, mutant) for r in rig.kernels for mutant in mutations.mutants(r.baseline.source)]
    chance.shuffle(every)
    by_kind = [[each for each in every if each[1].kind == kind] for kind in mutations.KINDS]
    in_turn = list(filter(None, itertools.chain(*itertools.zip_longest(*by_kind))))
    for lap in itertools.count():
        for region, mutant in in_turn:
            space = Space(region.baseline, 0, region.size_names) if lap else None
            plan = chance.choice(space.sample(32)) if lap else region.baseline
            yield region, plan, mutant


def run_shard(dtype, shard, shards, count, commit):
    rows = []
    with rigs.captured(dtype) as rig:
        chosen = list(itertools.islice(schedule(rig, dtype), shard, count, shards))
        for region, plan, mutant in sorted(chosen, key=lambda each: each[0].id):
            candidate = Candidate(
                replace(plan, source=mutant.source), Recipe("mutants"), mutant.after
            )
            verdict = rig.first_gates(region, candidate).verdict
            rows.append(
                {
                    "dtype": dtype,
                    "kernel": region.kernels[0],
                    "config": rigs.config_of(plan),
                    "kind": mutant.kind,
                    "before": mutant.before,
                    "after": mutant.after,
                    "outcome": outcome(rig, verdict, plan, candidate.plan),
                    "rule": verdict.rule,
                    "reason": verdict.reason,
                    **describe_setup(rig.capture.environment, commit),
                }
            )
    return rows


def outcome(rig, verdict, original, mutated):
    if not verdict.passed:
        return "does not compile" if verdict.rule == "compile" else "refused"
    jobs = [KernelJob(plan.steps[0], source=plan.source) for plan in (original, mutated)]
    before, after = rig.pool.compile(jobs, rig.capture.environment)
    return "same binary" if before.digest == after.digest else "survived"


def main():
    parser = rigs.build_parser(__doc__)
    parser.add_argument("--count", type=int, default=234)
    parser.add_argument("--processes", type=int, default=9)
    arguments = parser.parse_args()
    each, shards = -(arguments.count // -3), max(1, arguments.processes // 3)
    jobs = [
        (dtype, shard, shards, each, arguments.commit)
        for dtype in rigs.DTYPES
        for shard in range(shards)
    ]
    rows = rigs.in_parallel(run_shard, jobs, arguments.processes)
    write_csv(arguments.out, rows)
    outcomes = Counter(row["outcome"] for row in rows)
    print(dict(outcomes))
    raise SystemExit(1 if outcomes["survived"] else 0)


if __name__ == "__main__":
    main()
