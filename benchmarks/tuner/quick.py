"""Runs Helion's `quick` tuner, and times its choice beside a run's patch and the baseline.

echo KERNEL… | python -m benchmarks.tuner.quick RUN_DIR, with examples/helion-kernels importable
"""

import functools
import json
import random
import runpy
import statistics
import sys
import time
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import bench
import helion
import kernels
import torch
from helion.autotuner.base_search import PopulationBasedSearch

from benchmarks.calls import compare
from kernelopt.engine.worker.measure import timing
from kernelopt.engine.worker.system import device

ROUNDS = 60


def tune(kernel, args):
    """The tuned kernel, its seconds, and those of them in which it timed its finalists again."""
    verify, verifying = PopulationBasedSearch.final_rebenchmark_best, []

    def timed_verify(*arguments):
        started = time.monotonic()
        best = verify(*arguments)
        verifying.append(time.monotonic() - started)
        return best

    tuned = helion.kernel(kernel.fn, autotune_effort="quick")
    with mock.patch.object(PopulationBasedSearch, "final_rebenchmark_best", timed_verify):
        started = time.monotonic()
        tuned.autotune(args)
        return tuned, time.monotonic() - started, sum(verifying)


def gpu_times(arms, args):
    """Without the host's share, which would hide a difference between two configs."""
    times = {name: [] for name in arms}
    for _ in range(ROUNDS + 1):
        for name in random.sample([*arms], len(arms)):
            device.flush_l2()
            torch.cuda._sleep(timing.HOST_HEAD_START_CYCLES)
            times[name].append(device.gpu_ms(functools.partial(arms[name], *args)))
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def main(run):
    names = sys.stdin.read().split()  # waits until kernelopt is done
    patch = run / "patch" / "kernels.py"
    patched = runpy.run_path(str(patch)) if patch.exists() else vars(kernels)
    for name in names:
        baseline, args = getattr(kernels, name), bench.ARGUMENTS[name]()
        tuned, tuner_s, verifying_s = tune(baseline, args)
        arms = {"baseline": baseline, "optimized": patched[name], "tuner": tuned}
        found = {"name": name, "tuner_s": tuner_s, "verifying_s": verifying_s}
        found["gpu_ms"] = gpu_times(arms, args)
        found["call"] = asdict(compare(baseline, patched[name], args, {}, ROUNDS))
        print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
