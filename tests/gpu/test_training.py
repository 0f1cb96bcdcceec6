"""What only a GPU has: dropout inside fused attention, and a call's memory and busy time."""

import pytest

from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.core.types import Target
from kernelopt.engine.search.confirm import judge_speed
from tests.support.engine import captured

pytestmark = pytest.mark.gpu

MODEL = """
import torch

def build():
    layer = torch.nn.TransformerEncoderLayer(256, 4, activation="gelu", batch_first=True)
    return layer, torch.randn(16, 256, 256)
"""


def test_a_transformer_layer_with_dropout_passes_gate_3_and_has_its_costs_measured(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    target = Target("net", "net.py", factory="build", train=True, autocast="bfloat16")
    with captured(tmp_path, target) as net:
        kernels = [region for region in net.capture.regions if len(region.kernels) == 1]
        winners = [
            net.winner(region, found[0].plans[0])
            for region in kernels
            if (found := find_schedules(region))
        ]
        staged = net.stage(winners)
        verdict = staged.check_model()
        _, [case] = judge_speed(staged.time, staged.restart, net.workspace.clock, 1.03)
    assert verdict.passed and "with the same random draws" in verdict.reason
    assert net.capture.eager_ms > 0 and case.eager_ms > 0
    assert 0 < case.baseline_busy_ms < 1.1 * case.baseline_ms
    assert min(case.baseline_peak_bytes, case.optimized_peak_bytes, case.eager_peak_bytes) > 2**20
