"""Cross-entropy in one pass gives torch's loss and gradient, and leaves near misses alone."""

import pytest

from kernelopt.engine.backends.graph.site import MatchSite
from kernelopt.engine.core.types import Target
from tests.runtime.graph.subprocesses import DEVICES, read_results
from tests.support.engine import captured

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cross-entropy")]

REWRITTEN = (
    *("upcast", "fp16 sum", "another ignore_index", "all ignored", "non-finite"),
    *("several blocks", "strided", "shifted", "after a matmul", "inference", "mean's old name"),
)
NEAR_MISSES = (
    *("smoothed", "weighted", "probabilities", "capped", "rounded", "fewer classes"),
    *("few classes", "changed later"),
)
APPLIED = {
    **{case: ["one-pass"] for case in REWRITTEN},
    **{case: [] for case in NEAR_MISSES},
    **{case: ["padded", "one-pass"] for case in ("padded", "padded and returned")},
    "dynamic": ["one-pass", "one-pass"],  # a static graph, and then a dynamic one
}


@pytest.fixture(scope="module", params=DEVICES)
def results(request):
    return read_results("tests.runtime.graph.cross_entropy", request.param)


@pytest.mark.parametrize("case", APPLIED)
def test_it_is_as_close_to_float64_as_torch(results, case):
    assert results[case] == APPLIED[case]


MODEL = """import torch

class Loss(torch.nn.Module):
    def forward(self, logits, labels):
        return torch.nn.functional.cross_entropy(logits.float(), labels, ignore_index=-1)

def build():
    logits = torch.randn(2, 2056).bfloat16()[:, :2051].requires_grad_()
    return Loss(), (logits, torch.tensor([2050, 7]))
"""


@pytest.mark.usefixtures("no_gpu")
def test_both_kernels_pass_gates_1_and_2(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    with captured(tmp_path, Target("net", "net.py", factory="build", train=True)) as net:
        [match] = net.capture.matches
        site, [form] = MatchSite(match, net.capture), match.forms
        [(_, trial)] = net.evaluator.screen(site, [form])
        verdict = trial.verdict or net.evaluator.examine(site, form).verdict
    assert len(match.launches[form.name]) == 2
    assert verdict.passed, verdict
