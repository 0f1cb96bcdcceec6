"""Replacement folders for made-up captures and winners, and edits to real ones."""

import json
from dataclasses import replace

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Candidate, LaunchPlan, Region, Step, make_module
from kernelopt.engine.core.types import Environment, Recipe, Target
from kernelopt.engine.search.site import Winner
from kernelopt.engine.store.checkout import Checkout

NET = Target("net.py:build", "net.py", factory="build")
H200 = Environment("2.13.0", "3.7.1", "3.11", "H200", 90, 4000.0, 132)
KERNEL = "@triton.jit\ndef kernelopt_fused_add_0(out_ptr0):\n    tl.store(out_ptr0, {})\n"


def plan(name):
    step = Step("kernelopt_fused_add_0", (), {}, ("1", "1", "1"), {})
    return LaunchPlan(make_module([KERNEL.format(sum(name.encode()))]), (step,))


def region(kernels):
    """Each letter is a kernel that takes 10 ms, launched at its place in the alphabet."""
    start, time_ms = ord(kernels[0]) - ord("a"), 10.0 * len(kernels)
    return Region(kernels, kernels, (), tuple(kernels), plan(""), (), (), (start,), 0, time_ms)


def capture(*regions, on=H200):
    return Capture(on, "", "net.py", tuple(map(region, regions)), time_ms=100.0)


def winner(kernels, time_ms=5.0, name="old"):
    candidate = Candidate(plan(name), Recipe("test"), name)
    site = RegionSite(region(kernels), capture())
    return Winner(site, candidate, None, site.time_ms, time_ms)


def commit(root, changes):
    for path, content in changes.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            (root / path).unlink()
        else:
            (root / path).write_bytes(content)


def add(root, *regions, on=H200, name="old", target=NET):
    """Apply a follow-up that replaces these regions, and return its patch."""
    winners = [winner(each, name=name) for each in regions]
    captured = replace(capture(*regions, on=on), module_path=target.path)
    commit(root, changes := patch.build(Checkout(root), target, captured, winners))
    return changes


def claim_verified_on(root, **environment):
    """Make the folder's only target file name another GPU or version."""
    [file] = root.glob("kernelopt_replacements/targets/*.json")
    data = json.loads(file.read_text())
    data["verified_on"] = [each | environment for each in data["verified_on"]]
    file.write_text(json.dumps(data))
