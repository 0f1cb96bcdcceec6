"""A model's graph is rewritten, gated and shipped, with a made-up clock."""

import json
import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from kernelopt.engine.search.confirm import NO_GPU
from tests.support.cli import kernelopt
from tests.support.folders import claim_verified_on

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_gpu"), pytest.mark.xdist_group("graph")]

MODEL = """import os
import torch
if "PLAIN_USER" not in os.environ:
    import pretend_gpu

class Net(torch.nn.Module):
    def forward(self, q, k):
        k = k.repeat_interleave(2, 1)
        mask = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril()
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, mask).tanh()

def draw(length):
    return torch.randn(1, 4, length, 8), torch.randn(1, 2, length, 8)

def build():
    return Net(), [draw(32), draw(48)]
"""

# It stops after AOTAutograd, since the machine may have no C++ compiler for the rest.
USER = """import json, sys, torch
from torch._inductor import compile_fx
sys.modules["kernelopt"] = None
import net

seen = []
def own_pass(graph):
    calls = graph.find_nodes(op="call_function", target=torch._C._nn.scaled_dot_product_attention)
    seen.extend(bool(call.kwargs.get("is_causal")) for call in calls)

compile_fx.compile_fx = lambda module, inputs, **_: compile_fx.run_pre_grad_passes(module, inputs)
torch._inductor.config.pre_grad_custom_pass = own_pass
compiled = torch.compile(net.Net())
for length in map(int, sys.argv[1:]):
    inputs = net.draw(length)
    torch.testing.assert_close(compiled(*inputs), net.Net()(*inputs))
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    root, run = tmp_path_factory.mktemp("checkout"), tmp_path_factory.mktemp("run") / "run"
    (root / "net.py").write_text(MODEL)
    shutil.copy(Path(__file__).parents[3] / "support" / "pretend_gpu.py", root)
    flags = ("--library-calls", "compete", "--out", run)
    code, result = kernelopt("optimize", f"{root}/net.py:build", *flags)
    [target] = result["targets"]
    assert (code, target["outcome"]) == (0, "improved"), target
    shutil.copytree(run / "patch", root, dirs_exist_ok=True)
    return root, target


def test_the_rewrite_and_the_kernels_after_it_pass_the_gates_together(shipped):
    _, target = shipped
    assert target["rewrites"] == [{"rule": "causal-attention", "source": "net.py:10"}]
    assert [match["outcome"] for match in target["matches"]] == ["rewritten"]
    assert [each["proposer"] == "graph" for each in target["replacements"]] == [True, False]
    assert all(case["speedup"] > 2 for case in target["cases"])


@pytest.mark.parametrize("asked, outcome", [(0.99, "improved"), (1.01, "kept")])
def test_a_rewrite_that_gains_too_little_alone_ships_only_if_the_whole_passes(
    shipped, tmp_path, asked, outcome
):
    (root := tmp_path / "checkout").mkdir()
    (root / "net.py").write_text(MODEL)
    shutil.copy(shipped[0] / "pretend_gpu.py", root)
    whole = statistics.geometric_mean(case["speedup"] for case in shipped[1]["cases"])
    flags = ("--library-calls", "compete", "--min-speedup", f"{asked * whole}x")
    _, result = kernelopt("optimize", f"{root}/net.py:build", *flags, "--out", tmp_path / "run")
    [target] = result["targets"]
    assert target["outcome"] == outcome, target
    assert statistics.geometric_mean(it["speedup"] for it in target["cases"]) > 0.995 * whole
    assert (tmp_path / "run/patch.diff").exists() == (outcome == "improved")
    for key in ("rewrites", "replacements"):
        assert len(target[key]) == (len(shipped[1][key]) if outcome == "improved" else 0)


def test_plain_torch_compile_rewrites_within_the_range_and_before_the_users_pass(shipped):
    def use(*lengths):
        command, env = [sys.executable, "-c", USER, *lengths], os.environ | {"PLAIN_USER": "1"}
        return json.loads(subprocess.check_output(command, cwd=shipped[0], env=env))

    # The first graph is static, and the second is dynamic and serves every other length.
    assert use("40", "41", "100") == [True, True]
    assert use("100") == [False]


def test_check_gates_it_again(shipped, tmp_path, monkeypatch):
    root = shutil.copytree(shipped[0], tmp_path / "checkout")
    claim_verified_on(root, gpu=None, capability=None, multiprocessors=None)
    monkeypatch.setenv("PLAIN_USER", "1")
    _, result = kernelopt("check", "--repo", root)
    [target] = result["targets"]
    assert target["status"] == "undecided" and NO_GPU.reason in target["reason"], target


def test_a_run_removes_a_stale_rewrite_and_keep_only_names_what_matches(shipped, tmp_path):
    root = shutil.copytree(shipped[0], tmp_path / "checkout")
    source = (root / "net.py").read_text()
    (root / "net.py").write_text(source.replace(".tril()", ".triu()"))
    flags = ("--min-speedup", "100x", "--out", tmp_path / "run")
    _, result = kernelopt("optimize", f"{root}/net.py:build", *flags)
    [target] = result["targets"]
    assert ["causal-attention"] in [each["kernels"] for each in result["retired"]]
    assert target["rewrites"] == []
    assert [(it["rule"], it["outcome"]) for it in target["matches"]] == [
        ("grouped-attention", "not-tried")
    ]


LOSS = """import torch

class Loss(torch.nn.Module):
    def forward(self, logits, labels):
        return torch.nn.functional.cross_entropy(logits, labels, ignore_index=-1, reduction="none")

def build():
    return Loss(), (torch.randn(3, 2051).bfloat16(), torch.tensor([2050, 7, 90]))
"""


def test_keep_applies_a_rule_that_changes_no_library_call(tmp_path):
    (tmp_path / "net.py").write_text(LOSS)
    _, result = kernelopt("optimize", f"{tmp_path}/net.py:build", "--out", tmp_path / "run")
    [target] = result["targets"]
    assert target["rewrites"] == [{"rule": "cross-entropy", "source": "net.py:5"}], target
