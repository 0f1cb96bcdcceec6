"""Times each launching function once more, before and after a run's patch, apart from the engine.

python -m benchmarks.liger.retime RUN_DIR [OP…], with the unpatched liger_kernel importable
"""

import functools
import importlib
import json
import random
import runpy
import sys
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.liger import workload
from kernelopt.engine.evidence import Blocks
from kernelopt.engine.gates import performance
from kernelopt.engine.worker import device

BLOCKS = 200


def compare(before, after, args, kwargs):
    """Whole calls from an idle GPU, in random order, on fresh copies of the inputs."""
    inputs = [(each, each.clone()) for each in args if isinstance(each, torch.Tensor)]
    arms = (before, before, after)
    times = ([], [], [])
    for _ in range(BLOCKS + 1):
        for arm in random.sample(range(3), 3):
            for tensor, values in inputs:
                tensor.data.copy_(values)
            device.flush_l2()
            times[arm].append(device.wall_ms(functools.partial(arms[arm], *args, **kwargs)))
    for tensor, values in inputs:
        tensor.data.copy_(values)
    return performance.summarise(Blocks(before.__name__, *(each[1:] for each in times)))


def intercept(run, place, timings):
    path, name = place.split(":")
    module = importlib.import_module(path.removeprefix("src/")[: -len(".py")].replace("/", "."))
    before, patched = getattr(module, name), run / "patch" / path
    after = runpy.run_path(str(patched))[name] if patched.exists() else before

    def timed(*args, **kwargs):
        timings[place] = asdict(compare(before, after, args, kwargs))
        return before(*args, **kwargs)

    setattr(module, name, timed)


def main(run, names):
    timings = {}
    targets = json.loads((run / "result.json").read_text())["targets"]
    for place in {each["id"].rpartition(":")[0] for t in targets for each in t["regions"]}:
        intercept(run, place, timings)
    workload.main(names)
    (run / "retimed.json").write_text(json.dumps(timings, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
