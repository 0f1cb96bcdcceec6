"""Do the replacements change how a model trains? Run this after `python -m benchmarks.models`.

python -m benchmarks.models.losses

It trains the baseline, the patched model and two other correct builds from the same weights and
seeds, and prints how far apart their loss curves are.
"""

import itertools
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.models import runs
from benchmarks.rows import write_csv

RESULTS = Path("benchmarks/results")
# Inductor's options. Neither of the last two changes a precision, or the random numbers.
CORRECT_BUILDS = {
    "baseline": {},
    "looped": {"triton.persistent_reductions": False, "split_reductions": False},
    "less_fused": {"max_fusion_size": 2},
}


def train(job, workspace, root, steps, options):
    [target] = job.targets
    if target.compile.get("mode") == "reduce-overhead":  # or Inductor would write other guards
        options = options | {"triton.cudagraphs": True}
    arguments = [root / target.path, target.factory, str(steps), json.dumps(options)]
    arguments += [target.autocast] if target.autocast else []
    return runs.run_script("train.py", job, workspace, *arguments)


def distance(one, other):
    return math.dist(one, other) / math.sqrt(len(one))


def compare(name, arguments):
    """Whether there were replacements, and they ran."""
    job, directory = runs.run_of(name, arguments)
    changes = directory.read_patch() if directory.finished else {}
    if not changes and arguments.small:
        changes = runs.untimed_patch(job, directory)
    if not changes:
        print(f"{name}: {directory.path} has no patch; run python -m benchmarks.models first")
        return False
    with runs.workspace_for(job) as workspace:
        builds = {build: (runs.ROOT, options) for build, options in CORRECT_BUILDS.items()}
        builds["patched"] = runs.patched_copy(workspace, changes), {}
        with ThreadPoolExecutor() as pool:  # nothing is timed
            started = {
                build: pool.submit(train, job, workspace, root, arguments.steps, options)
                for build, (root, options) in builds.items()
            }
    curves = {build: done.result()["losses"] for build, done in started.items()}
    steps = zip(*curves.values(), strict=True)
    out = (arguments.runs if arguments.small else RESULTS) / f"losses-{name}.csv"
    write_csv(out, [dict(zip(curves, s, strict=True)) for s in steps])
    first, *_, last = curves["baseline"]
    hits, misses = (started["patched"].result()[key] for key in ("hits", "misses"))
    print(f"{name}: the loss goes from {first:.4g} to {last:.4g}; replacements ran {hits} times")
    for one, other in (*itertools.combinations(CORRECT_BUILDS, 2), ("baseline", "patched")):
        print(f"  rms distance of {one} from {other}: {distance(curves[one], curves[other]):.3g}")
    for miss in misses:
        print(f"  {miss}")
    return hits > 0


def main():
    parser = runs.parser(__doc__, runs.TRAINING)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("a curve needs at least 2 steps")
    compared = [compare(name, arguments) for name in arguments.names]
    return 0 if all(compared) else 3


if __name__ == "__main__":
    sys.exit(main())
