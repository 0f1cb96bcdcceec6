"""Prints which launching functions of each given folder take an edit. kernelopt is not imported.

Launches are noted and not made, so this also runs outside the interpreter with no GPU.
"""

import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.runtime.jit import KernelInterface


def takes_an_edit(ops, name, *arguments):
    answers = []

    def note(kernel, grid):
        variables = sys._getframe(1).f_locals
        answers.extend(value for flag, value in variables.items() if flag.startswith("tuned"))
        return lambda *args, **kwargs: None

    with mock.patch.object(KernelInterface, "__getitem__", note):
        getattr(ops, name)(*(arguments or (torch.zeros(8, 16), torch.zeros(8, 16))))
    return any(answers)


def load(folder):
    for name in ("ops", "shared"):
        sys.modules.pop(name, None)
    with mock.patch.object(sys, "path", [str(folder), *sys.path]):
        return importlib.import_module("ops")


def edited(ops):
    return [name for name in ("apply", "autotuned", "thirds") if takes_an_edit(ops, name)]


sys.dont_write_bytecode = True
found = {folder.name: edited(load(folder)) for folder in Path(sys.argv[1]).iterdir()}
ops = load(Path(sys.argv[1], "as verified"))
x, long = torch.zeros(8, 16), torch.zeros(256)
calls = {
    "apart in one buffer": (long[:128].view(8, 16), long[128:].view(8, 16)),
    "in place": (x, x),
    "overlapping": (long[:128].view(8, 16), long[4:132].view(8, 16)),
    "overlapping in two storages": (x, torch.from_numpy(x.numpy())),
    "transposed": (torch.zeros(16, 8).t(), x),
    "expanded": (torch.zeros(16).expand(8, 16), x),
}
found["calls"] = [name for name, pair in calls.items() if takes_an_edit(ops, "apply", *pair)]
with mock.patch.object(triton, "__version__", "99.0.0"):
    found["another Triton"] = edited(ops)


def guarded(x):
    return x + ops._kernelopt_is_tuned_for(**keywords)


keywords = {"gpu": None, "triton_version": triton.__version__}
keywords["fingerprint"] = ops._kernelopt_fingerprint(guarded.__code__, globals())
compiled = torch.compile(guarded, backend="eager", fullgraph=True)
found["under torch.compile"] = [bool(each(torch.zeros(1))) for each in (guarded, compiled)]
print(json.dumps(found))
