"""Times each launching function once more, before and after a run's patch, apart from the engine.

python -m benchmarks.liger.retime RUN_DIR [OP…], with the unpatched liger_kernel importable
"""

import importlib
import json
import runpy
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks.calls import compare
from benchmarks.liger import workload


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
