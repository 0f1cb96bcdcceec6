"""Times each launching function once more, before and after a run's patch, apart from the engine.

python -m benchmarks.liger.retime RUN_DIR [OP…], with the unpatched liger_kernel importable

An edit with a range of rows is also timed at three counts inside it that were not recorded. At
those, at 1 and just outside the range, its results are compared with the unpatched function's.
"""

import importlib
import json
import runpy
import sys
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.calls import compare
from benchmarks.liger import workload

INSIDE = (0.3, 0.55, 0.8)  # of the way through the range, on a logarithmic scale


def resize(args, recorded, rows):
    """Return copies of the arguments, with rows left out or repeated."""

    def copy(value):
        if not isinstance(value, torch.Tensor):
            return value
        if value.shape[:1] != (recorded,):
            return value.detach().clone()
        return value.detach()[torch.arange(rows, device=value.device) % recorded]

    return [*map(copy, args)]


def find_error(before, after, make_args, kwargs):
    """Return the largest difference in a result or an argument, over its largest element."""
    calls = ((function, make_args()) for function in (before, after))
    old, new = (tree_leaves([function(*args, **kwargs), args]) for function, args in calls)
    pairs = (pair for pair in zip(old, new, strict=True) if isinstance(pair[0], torch.Tensor))
    errors = [(a - b).abs().max() / a.abs().max() for a, b in pairs if not torch.equal(a, b)]
    return float(torch.stack(errors).max()) if errors else 0.0


def try_rows(before, after, args, kwargs, low, high):
    """Yield what the patched function does at other row counts, if it starts from a matrix."""
    recorded = len(args[0])
    if args[0].ndim != 2 or not low <= recorded <= high:
        return
    inside = {round(low * (high / low) ** share) | 1 for share in INSIDE} - {recorded}
    for rows in sorted({1, low - 1, *inside, high + 1}):
        # A guard hands its reason for saying no to this function, which gives the answer.
        report = mock.Mock(wraps=after.__globals__["_kernelopt_report"])
        with mock.patch.dict(after.__globals__, _kernelopt_report=report):
            error = find_error(before, after, lambda n=rows: resize(args, recorded, n), kwargs)
        ran = any(not call.args[1] for call in report.call_args_list)
        found = {"rows": rows, "in_range": low <= rows <= high, "edit_ran": ran, "error": error}
        if rows in inside:
            found |= asdict(compare(before, after, resize(args, recorded, rows), kwargs))
        yield found


def describe(row):
    words = [
        f"{row['rows']:>7} rows",
        "inside the range" if row["in_range"] else "outside the range",
        "the edit ran" if row["edit_ran"] else "the original ran",
        f"differs from the unpatched by {row['error']:.1e}" if row["error"] else "equal results",
    ]
    if "speedup" in row:
        words.append("{speedup:.3f}x ({speedup_low:.3f}x to {speedup_high:.3f}x)".format(**row))
    return ", ".join(words)


def intercept(run, place, span, timings):
    path, name = place.split(":")
    module = importlib.import_module(path.removeprefix("src/")[: -len(".py")].replace("/", "."))
    before, patched = getattr(module, name), run / "patch" / path
    after = runpy.run_path(str(patched))[name] if patched.exists() else before

    def timed(*args, **kwargs):
        timings[place] = timing = asdict(compare(before, after, args, kwargs))
        print(f"{name}: {timing['speedup']:.3f}x as recorded; its range of rows is {span}")
        timing["other_rows"] = [*try_rows(before, after, args, kwargs, *span)] if span else []
        for row in timing["other_rows"]:
            print(describe(row))
        return before(*args, **kwargs)

    setattr(module, name, timed)


def main(run, names):
    timings = {}
    targets = json.loads((run / "result.json").read_text())["targets"]
    edits = (each for target in targets for each in target["replacements"])
    spans = {each["region"].rpartition(":")[0]: each.get("rows") for each in edits}
    for place in {each["id"].rpartition(":")[0] for t in targets for each in t["regions"]}:
        intercept(run, place, spans.get(place), timings)
    workload.main(names)
    (run / "retimed.json").write_text(json.dumps(timings, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
