"""One follow-up for a model whose batch varies."""

import json
import subprocess
import sys

import pytest

from tests.support.cli import kernelopt
from tests.support.local_repo import LocalRepo

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("whole GPU")]

MODEL = """import torch

def build():
    return torch.nn.MaxPool3d(3, 2, 1), [(torch.randn(n, 16, 64, 128, 128),) for n in (8, 16, 32)]
"""

USER = """
import json, torch, net
from torch._inductor.codecache import PyCodeCache

torch.set_default_device("cuda")
model, [runtime] = net.build()[0], PyCodeCache._kernelopt_runtimes.values()
compiled, replaced = torch.compile(model), {}
for batch in (8, 16, 32, 19, 1, 5, 40):
    clips, before = torch.randn(batch, 16, 64, 128, 128), runtime.hits.total()
    assert torch.equal(compiled(clips), model(clips)), batch
    replaced[batch] = runtime.hits.total() > before
print(json.dumps([batch for batch in replaced if not replaced[batch]]))
"""


def test_one_replacement_wins_at_three_sizes_and_all_others_are_right(tmp_path):
    repo = LocalRepo(tmp_path / "repo")
    repo.commit({"net.py": MODEL})
    code, result = kernelopt("optimize", f"{repo.path}/net.py:build", "--out", tmp_path / "run")
    [target] = result["targets"]
    assert (code, target["outcome"]) == (0, "improved"), target
    [replacement] = target["replacements"]
    print([case["speedup"] for case in target["cases"]])
    assert "verified for [8, " in replacement["description"]
    assert [case["speedup_low"] > 1.03 for case in target["cases"]] == [True] * 3

    repo.git("apply", tmp_path / "run" / "patch.diff")
    done = subprocess.run(
        [sys.executable, "-c", USER], cwd=repo.path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    assert {1, 5, 40} <= set(json.loads(done.stdout)) <= {1, 5, 40, 8}
