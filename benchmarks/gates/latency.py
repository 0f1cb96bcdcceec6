"""How long do gates 1 to 3 take for a finalist with 1 GiB of inputs?

    python -m benchmarks.gates.latency OUT.csv

The finalist sums a layer norm's rows in another order, so every case needs float64. The workers
are started beforehand, as they are during a search.
"""

import json
import time

from benchmarks.gates import rig as rigs
from benchmarks.rows import describe_setup, write_csv
from kernelopt.engine.backends.inductor.proposers.configs import Space
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.core.types import Recipe
from kernelopt.engine.search.site import Winner

SEARCH_S = 12  # stands for the search, during which the other workers import torch


def main():
    arguments = rigs.build_parser(__doc__).parse_args()
    with rigs.captured("gigabyte") as rig:
        rig.pool.confirmer.start()
        [region] = rig.kernels
        rig.evaluator.baseline_ms(rig.site(region))
        time.sleep(SEARCH_S)
        space = Space(region.baseline, 0, region.size_names)
        [plan] = space.find_nearest(region.baseline)
        candidate = Candidate(plan, Recipe("latency"), "another order")
        marks = [time.monotonic()]
        rig.evaluator.screen(rig.site(region), [candidate])
        marks.append(time.monotonic())
        trial = rig.evaluator.examine(rig.site(region), candidate)
        marks.append(time.monotonic())
        whole = rig.model_gate([Winner(rig.site(region), candidate, trial)])
        marks.append(time.monotonic())
    names = ("gate_1_and_screen_s", "gate_2_s", "gate_3_s")
    seconds = {name: round(marks[i + 1] - marks[i], 2) for i, name in enumerate(names)}
    verdicts = {"gate_2": trial.verdict.reason, "gate_3": whole.reason}
    row = {**seconds, "total_s": round(marks[-1] - marks[0], 2), **verdicts}
    print(json.dumps(row))
    write_csv(arguments.out, [row | describe_setup(rig.capture.environment, arguments.commit)])


if __name__ == "__main__":
    main()
