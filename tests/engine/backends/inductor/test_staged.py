"""Gate 3 and the bisection on whole models, with Inductor's own kernels restated or spoiled."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.protocol import CaptureModel
from kernelopt.engine.core.types import Host, Target, Verdict
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.search import bisect
from kernelopt.engine.search.staged import Staged
from kernelopt.engine.search.validator import Validator
from tests.support.cli import SOURCE
from tests.support.engine import captured

pytestmark = [pytest.mark.xdist_group("models"), pytest.mark.usefixtures("no_gpu")]

HERE = Path(__file__).parent
TRAINED = Target("trained", "nets.py", factory="trained", train=True, autocast="bfloat16")
DECODER = Target("decoder", "nets.py", factory="decoder", compile={"mode": "max-autotune"})

SINE, COSINE = r"tl_math\.sin\((\w+)\)", r"tl_math\.cos\((\w+)\)"


class Model:
    def __init__(self, net):
        self.workspace, self.capture, self.stage = net.workspace, net.capture, net.stage
        self._net, self.runner = net, net.pool.runner
        self.validator = Validator(net.evaluator.context, net.stage)

    def winner(self, pattern, new=r"\g<0>"):
        """The first kernel that has the pattern, with that replaced."""
        kernels = (region for region in self.capture.regions if len(region.kernels) == 1)
        region = next(each for each in kernels if re.search(pattern, each.baseline.source))
        plan = replace(region.baseline, source=re.sub(pattern, new, region.baseline.source))
        return self._net.winner(region, plan)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, no_gpu):
    root = tmp_path_factory.mktemp("nets").resolve()
    shutil.copy(HERE / "nets.py", root)
    with open_workspace(root, Host(), Clock(1800, lambda _: None)) as workspace:
        yield workspace


@pytest.fixture(autouse=True)
def same_seeds(monkeypatch):
    """On so small a model, gate 3 refuses a correct candidate on a few seeds."""
    monkeypatch.setattr("kernelopt.engine.backends.inductor.staged.fresh_seed", lambda: 0)


@contextlib.contextmanager
def model_of(workspace, target):
    with captured(workspace.root, target) as net:
        yield Model(net)


@pytest.fixture(scope="module")
def trained(workspace):
    with model_of(workspace, TRAINED) as model:
        yield model


@pytest.fixture(scope="module")
def decoder(workspace):
    with model_of(workspace, DECODER) as model:
        yield model


def test_blocks_are_compiled_as_their_user_does_and_share_their_kernels(trained):
    assert "under autocast to bfloat16; compiled in 2 blocks" in trained.capture.inputs
    assert {len(region.starts) for region in trained.capture.regions} == {2}
    assert not any("embedding" in region.kernels[0] for region in trained.capture.regions)


@pytest.mark.slow
def test_a_wrong_backward_kernel_is_dropped_and_an_inexact_one_passes_with_dropout(
    trained, monkeypatch
):
    for check, gate in (("check_static", "static"), ("check_correctness", "correctness")):
        # Gate 2 would stop both, and gate 3 must stand on its own.
        monkeypatch.setattr(Staged, check, lambda _, gate=gate: Verdict(gate, "passed", ""))
    inexact = trained.winner(SINE, r"1.00002 * \g<0>")  # it tips a few roundings to bf16
    wrong = trained.winner(COSINE, r"1.1 * \g<0>")
    settled = bisect.confirm_and_bisect(
        [inexact, wrong], trained.validator, bool, trained.workspace.clock
    )
    [dropped] = settled.dropped
    assert dropped.description == wrong.site.kernels[0]
    assert "output.gradient." in dropped.verdict.reason
    assert settled.winners == [inexact]
    assert "with the same random draws" in settled.confirmation.model.reason


@pytest.mark.slow
@pytest.mark.parametrize(
    "pattern, new, says",
    [
        pytest.param(r"tl\.rand\(\w+", r"1 + \g<0>", "^randomness", id="no dropout"),
        pytest.param(r"tl\.rand\(\w+", "tl.rand(7", "^randomness", id="frozen dropout"),
        pytest.param(r"\b0\.9\b", "0.8", "^rms: .*running_", id="another momentum"),
    ],
)
def test_a_model_with_dropout_is_refused_for(trained, pattern, new, says):
    verdict = trained.validator.probe_correctness([trained.winner(pattern, new)])
    assert verdict.status == "failed" and re.search(says, verdict.reason), verdict.reason


@pytest.mark.slow
def test_the_replacements_run_in_every_rank_under_ddp(trained, tmp_path):
    staged = trained.stage([trained.winner(SINE), trained.winner(COSINE)])
    environment = {"PYTHONPATH": str(SOURCE), "TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, HERE / "ranks.py", staged.request.root, tmp_path / "store"],
        env=os.environ | trained.workspace.worker_env | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    first, second = map(json.loads, done.stdout.splitlines())
    assert first == second
    assert (first["hits"], first["misses"]) == (dict.fromkeys(staged.files, 2), {})


def test_every_call_starts_from_the_same_kv_cache_and_what_it_adds_is_checked(decoder):
    verdict = decoder.validator.probe_correctness([decoder.winner(SINE, r"1.0000001 * \g<0>")])
    assert verdict.reason.startswith("as close to float64 as"), verdict.reason
    verdict = decoder.validator.probe_correctness([decoder.winner(SINE, r"tl_math.cos(\1)")])
    assert re.search(r"^rms: .*arguments.*keys\[0\]", verdict.reason), verdict.reason


@pytest.mark.parametrize(
    "factory, says",
    [
        ("remembering", "keys changes shape with every call"),
        ("parallel", "gives a DataParallel: return the module inside it"),
        ("sparse", r"input\[0\] of net is a sparse or nested tensor"),
        ("tuned_blocks", "0 is compiled with other settings than the target's"),
    ],
)
def test_what_is_unsupported_gets_a_reason(decoder, factory, says):
    target = Target("net", "nets.py", factory=factory)
    with pytest.raises(WorkerFailed, match=says) as failure:
        decoder.runner.ask(CaptureModel(str(decoder.workspace.root), target))
    assert failure.value.kind == "input"
