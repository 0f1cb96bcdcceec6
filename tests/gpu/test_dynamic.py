"""One replacement for a model whose batch varies."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.core.types import Recipe, Target
from kernelopt.engine.gates import performance
from tests.support.cli import kernelopt
from tests.support.engine import captured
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

LINEAR = """import torch

def cases(*rows):
    model = torch.nn.Sequential(torch.nn.Linear(2048, 4096), torch.nn.GELU())
    return model, [(torch.randn(count, 2048),) for count in rows]

def build():
    return cases(2048, 3072, 4096)

def in_production():
    return cases(2048, 3072, 4096, 2999, 100)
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


def test_a_competing_matmul_wins_at_three_row_counts_and_is_right_at_others(tmp_path):
    """It has no search, so that it is quick and always launches with TMA descriptors."""
    (tmp_path / "net.py").write_text(LINEAR)
    target = Target("net", "net.py", factory="build", compile={"dynamic": True})
    with captured(tmp_path, target) as net:
        region = max(net.capture.library_regions, key=lambda region: len(region.kernels))
        plan = next(each.plan for each in find_choices(region) if each.config["use_tma"])
        winner = net.evaluator.prove(net.site(region), Candidate(plan, Recipe("test"), ""))
        assert winner, [trial.verdict for trial in net.evaluator.trials.values()]
        assert [site.region.library.batch for site in winner.below] == [3585, 3072, 2561, 2048]

        staged = net.stage([winner])
        staged.request = replace(staged.request, target=replace(target, factory="in_production"))
        staged.load()
        verdict = staged.judge_loaded()
        assert verdict.passed, verdict.reason
        cases = [*map(performance.summarize, staged.time().cases)]
    print([case.speedup for case in cases])
    assert [case.speedup_low > 1.2 for case in cases[:4]] == [True] * 4  # the last is out of range
