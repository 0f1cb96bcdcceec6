"""A merged follow-up with a library call and a kernel in it, on the pretend GPU."""

import json

from tests.support.cli import kernelopt
from tests.support.local_repo import LocalRepo

MODEL = """import pretend_gpu
import torch
from torch._inductor.select_algorithm import extern_kernels


def mm(*operands, out):  # the host waits for it, or else replacing it would gain nothing
    pretend_gpu.Clock.launching_ms += pretend_gpu.COMPILERS_MS
    return torch.mm(*operands, out=out)


pretend_gpu.Clock.is_launch_bound, extern_kernels.mm = True, mm


class Net(torch.nn.Module):
    def forward(self, x, weight):
        hidden = (x @ weight).relu()
        torch._dynamo.graph_break()
        return hidden.sin()


def build():
    return Net(), (torch.randn(32, 8), torch.randn(8, 32))
"""


def merge_follow_up(folder, python):
    repo = LocalRepo(folder / "repo")
    repo.commit({"net.py": MODEL})
    flags = ("--library-calls", "compete", "--python", python, "--out", folder / "search")
    _, result = kernelopt("optimize", f"{repo.path}/net.py:build", *flags)
    assert result["targets"][0]["outcome"] == "improved", result["targets"][0]["reason"]
    repo.git("apply", folder / "search/patch.diff")
    repo.commit({})
    return repo, result["targets"][0]


def refresh(repo, python, out):
    """Return the refresh's result, and the target's file once its patch is applied."""
    flags = ("--refresh", "--python", python, "--out", out)
    code, found = kernelopt("check", "--repo", repo.path, *flags)
    [target] = found["refresh"]["targets"]
    assert (code, target["outcome"]) == (1, "improved"), target["reason"]
    assert [gate["status"] for gate in target["gates"]] == ["passed"] * 4
    repo.git("apply", out / "patch.diff")
    [file] = repo.path.glob("kernelopt_replacements/targets/*.json")
    return found["refresh"], json.loads(file.read_text())
