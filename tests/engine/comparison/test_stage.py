"""`kernelopt pr` compares real models, kernels and commands, on the pretend GPU."""

import json
from pathlib import Path

import pytest

from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.comparison import stage
from kernelopt.engine.comparison.pair import Undecided
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.comparison import Base, BaseComparison
from kernelopt.engine.core.types import Host, Job, Target
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.store.journal import Journal
from kernelopt.engine.store.rundir import RunDirectory
from tests.support.cli import kernelopt
from tests.support.local_repo import CONFIG, LocalRepo

pytestmark = pytest.mark.usefixtures("no_gpu")

PRETEND_GPU = (Path(__file__).parents[2] / "support" / "pretend_gpu.py").read_text()
MODEL = """\
import torch
import pretend_gpu

class Net(torch.nn.Module):
    def forward(self, x):
        y = x * 2
        return y.relu() + 1

def build():
    return Net(), (torch.randn(4, 8),)
"""
BREAK = ("        return y", "        print(end='')\n        return y")
KERNEL = """\
import triton
import triton.language as tl

@triton.jit
def double(x, N: tl.constexpr):
    at = x + tl.arange(0, N)
    tl.store(at, 2 * tl.load(at))

def run(x):
    double[(1,)](x, 32)
    return x
"""
SCRIPT = """\
import torch
import net, ops

model = torch.compile(net.Net())
for _ in range(3):
    ops.run(torch.ones(1 << 18))
    model(torch.ones(4, 8))
"""


def compare(folder, config, before, after, *flags):
    repo = LocalRepo(folder / "repo")
    repo.change({CONFIG: config, "pretend_gpu.py": PRETEND_GPU, **before}, after)
    words = ("--repo", repo.path, "--base", "main", "--out", folder / "run", *flags)
    code, result = kernelopt("pr", *words)
    return code, {target["name"]: target for target in result["targets"]}


@pytest.mark.slow
def test_a_graph_break_is_slower_at_its_line_and_a_respelling_is_unchanged(tmp_path):
    config = "search: false\nmax-slowdown: 50%\ntargets: [model: a.py:build, model: b.py:build]"
    respelled = MODEL.replace("y.relu() + 1", "torch.add(torch.relu(y), 1)")
    after = {"a.py": MODEL.replace(*BREAK), "b.py": respelled}

    code, targets = compare(tmp_path, config, {"a.py": MODEL, "b.py": MODEL}, after)

    broken, same = (targets[f"{name}.py:build"]["comparison"] for name in "ab")
    assert (code, broken["verdict"], broken["exceeds_limit"]) == (1, "slower", True)
    assert broken["ratio"] == pytest.approx(2, rel=0.01)
    assert [(it["source"], it["kind"]) for it in broken["causes"]] == [("a.py:7", "graph-break")]
    assert (same["verdict"], same["has_equal_kernels"], same["causes"]) == ("unchanged", True, [])
    assert not any(target["trials"] for target in targets.values())

    code, again = kernelopt("pr", "--repo", tmp_path / "repo", "--resume", tmp_path / "run")
    assert (code, [it["comparison"] for it in again["targets"]]) == (1, [broken, same])


@pytest.mark.slow
def test_a_base_that_fails_does_not_stop_the_search(tmp_path):
    model = MODEL.replace("import pretend_gpu", "").replace("y.relu() + 1", "x.T")
    before, after = {"a.py": f"raise ValueError('old')\n{model}"}, {"a.py": model}

    code, targets = compare(tmp_path, "targets: [model: a.py:build]", before, after)

    [target] = targets.values()
    assert (code, target["outcome"], target["stop_cause"]) == (0, "kept", "no-sites")
    assert (target["comparison"]["verdict"], target["comparison"]["doubt"]) == ("undecided", "base")
    assert json.loads((tmp_path / "run" / "comparisons.json").read_text())["targets"]


@pytest.mark.parametrize(("has_searched", "again"), [(False, {"budget", "shared"}), (True, set())])
def test_a_new_try_compares_again_what_may_now_be_decided(tmp_path, has_searched, again):
    stored = {
        it: BaseComparison("undecided", doubt=it) for it in ("budget", "shared", "noise", "inputs")
    } | {"slower": BaseComparison("slower")}
    targets = tuple(Target(name, "absent.py") for name in stored)
    job = Job(str(tmp_path), targets, base=Base(str(tmp_path), "b"))
    directory = RunDirectory(tmp_path / "run")
    with directory.lock(), open_workspace(tmp_path, Host(), Clock(60, lambda _: None)) as space:
        directory.write_comparisons(job, stored)
        if has_searched:
            Journal(directory.journal).begin("sources")
        found = stage.compare_all(job, space, Commands(space), directory)

    assert {name for name in stored if found[name] != stored[name]} == again


def test_a_commands_model_is_found_at_the_base_though_its_weights_changed():
    old, new, same, other = (
        Target(f"net.py:{name}", "net.py") for name in ("Net-1", "Net-2", "Net-3", "Other-1")
    )

    assert stage.find_earlier(new, [same, other, old], [same, new]) is old
    assert stage.find_earlier(same, [old, same], [same, new]) is same
    assert stage.find_earlier(new, [same, other], [same, new]) is None
    with pytest.raises(Undecided):
        stage.find_earlier(new, [old, same], [new])


@pytest.mark.slow
def test_a_commands_model_and_kernel_are_compared(tmp_path):
    before = {"net.py": MODEL, "ops.py": f"{KERNEL}import pretend_gpu\n", "main.py": SCRIPT}
    twice = before["ops.py"].replace("    return x", "    double[(1,)](x, 32)\n    return x")
    after = {"net.py": MODEL.replace(*BREAK), "ops.py": twice}

    _, targets = compare(
        tmp_path, "targets: [command: python main.py]", before, after, "--no-search"
    )

    found = {name.partition("-")[0]: target["comparison"] for name, target in targets.items()}
    assert {name: (it["verdict"], it["causes"][0]["source"]) for name, it in found.items()} == {
        "net.py:Net": ("slower", "net.py:7"),
        "ops.py:double": ("slower", "ops.py:11"),
    }
