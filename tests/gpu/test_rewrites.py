"""Llama's attention is rewritten through the four gates, and is faster for a plain user."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from kernelopt.engine import optimize
from kernelopt.engine.core.types import Host, Job, Settings, Target
from kernelopt.engine.store.rundir import RunDirectory
from tests.support.cli import kernelopt

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("whole GPU")]

MODEL = """import torch


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        b, heads, n, d = k.shape
        k, v = (t[:, :, None].expand(b, heads, 4, n, d).reshape(b, -1, n, d) for t in (k, v))
        at = torch.arange(n, device=q.device)
        mask = (at[None, :] <= at[:, None]).expand(b, 1, n, n)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)


def build():
    shapes = ((4, 2048, heads, 128) for heads in (32, 8, 8))
    return Attention(), tuple(torch.randn(it).bfloat16().transpose(1, 2) for it in shapes)
"""

# The same process and caches serve both compiles, so a wrong cache key would show.
USER = """import json, os, sys, torch, triton.testing
sys.modules["kernelopt"] = None
import net

model, inputs = net.build()
inputs, times = [tensor.cuda() for tensor in inputs], []
for disable in "10":
    os.environ["KERNELOPT_DISABLE"] = disable
    torch.compiler.reset()
    compiled = torch.compile(model)
    torch.testing.assert_close(compiled(*inputs), model(*inputs), atol=0.02, rtol=0.02)
    times.append(triton.testing.do_bench(lambda: compiled(*inputs), return_mode="median"))
print(json.dumps(times))
"""


def test_a_causal_mask_and_copied_heads_are_rewritten(tmp_path):
    root = tmp_path / "checkout"
    root.mkdir()
    (root / "net.py").write_text(MODEL)
    flags = ("--library-calls", "compete", "--out", tmp_path / "run")
    code, result = kernelopt("optimize", f"{root}/net.py:build", *flags)
    [target] = result["targets"]
    print(*(target[key] for key in ("reason", "cases", "matches", "rejected", "dropped")), sep="\n")
    assert (code, target["outcome"]) == (0, "improved")
    assert target["rewrites"] == [{"rule": "causal-attention", "source": "net.py:10"}]

    shutil.copytree(tmp_path / "run" / "patch", root, dirs_exist_ok=True)
    env = os.environ | {"PYTHONPATH": "", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    stock_ms, rewritten_ms = json.loads(
        subprocess.check_output([sys.executable, "-c", USER], cwd=root, env=env)
    )
    print(stock_ms, rewritten_ms)
    assert stock_ms > 1.3 * rewritten_ms


TRAINING = """

class Loss(Attention):
    def forward(self, *inputs):
        heads = (t.unflatten(-1, (-1, 128)).transpose(1, 2) for t in inputs)
        return super().forward(*heads).transpose(1, 2).flatten(2).float().square().mean()


def train():
    inputs = (torch.randn(2, 2048, heads * 128).bfloat16() for heads in (16, 4, 4))
    return Loss(), tuple(tensor.requires_grad_() for tensor in inputs)
"""


def test_no_form_is_refused_where_the_models_gradient_has_other_strides(tmp_path):
    (tmp_path / "net.py").write_text(MODEL + TRAINING)
    target = Target("net.py:train", "net.py", factory="train", train=True)
    job = Job(str(tmp_path), (target,), Settings(library_calls="compete"), Host())
    [result] = optimize.run(job, RunDirectory(tmp_path / "run"), print).targets
    assert result.matches and "screen" not in result.rules
