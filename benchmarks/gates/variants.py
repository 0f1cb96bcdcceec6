"""Do the gates cry wolf? Correct variants of real kernels, through gates 1 to 3.

    python -m benchmarks.gates.variants OUT.csv

A variant has a random launch config, which changes the order of a reduction. Every other round
starts from a regenerated kernel where there is one. A round's variants share one model gate.
"""

import random

from benchmarks.gates import rig as rigs
from benchmarks.rows import describe_setup, write_csv
from kernelopt.engine.backends.inductor.proposers.configs import Space
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.core.protocol import Regenerate
from kernelopt.engine.core.types import Recipe
from kernelopt.engine.search.site import Winner

REGENERATIONS = (
    {},
    {"triton.prefer_nd_tiling": True, "triton.max_tiles": 3, "triton.persistent_reductions": False},
)


def variant(region, plan, chance):
    for index in range(len(plan.steps)):
        space = Space(plan, index, region.size_names)
        plan = chance.choice(space.sample(32))
    return Candidate(plan, Recipe("variants"), rigs.config_of(plan))


def run_round(dtype, number, commit):
    chance, options = random.Random(f"{dtype} {number}"), REGENERATIONS[number % 2]
    with rigs.captured(dtype) as rig:
        rig.pool.confirmer.start()
        regenerated = rig.pool.runner.ask(Regenerate(options)) if options else {}
        tried = []
        for region in rig.kernels:
            candidate = variant(region, regenerated.get(region.id, region.baseline), chance)
            tried.append(Winner(rig.site(region), candidate, rig.first_gates(region, candidate)))
        whole = rig.model_gate([each for each in tried if each.examined.verdict.passed])
    rows = []
    for each in tried:
        verdict = whole if each.examined.verdict.passed else each.examined.verdict
        rows.append(
            {
                "dtype": dtype,
                "kernel": each.site.kernels[0],
                "regenerated": each.site.id in regenerated,
                "config": each.candidate.description,
                "bitwise_equal": verdict.passed and not each.examined.accuracy,
                "passed": verdict.passed,
                "refusal": "" if verdict.passed else f"{verdict.name}: {verdict.reason}",
                **describe_setup(rig.capture.environment, commit),
            }
        )
    return rows


def main():
    parser = rigs.build_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="for each dtype")
    parser.add_argument("--processes", type=int, default=6)
    arguments = parser.parse_args()
    rounds = range(arguments.rounds)
    jobs = [(dtype, number, arguments.commit) for number in rounds for dtype in rigs.DTYPES]
    rows = rigs.in_parallel(run_round, jobs, arguments.processes)
    write_csv(arguments.out, rows)
    print(f"{sum(row['passed'] for row in rows)} of {len(rows)} correct variants passed")


if __name__ == "__main__":
    main()
