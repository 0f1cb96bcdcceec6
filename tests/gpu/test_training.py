"""What only a GPU has: dropout inside fused attention, and a call's memory and pace."""

import pytest

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.backends.inductor.jury import ModelJury
from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.core.plan import Candidate
from kernelopt.engine.core.types import Settings, Target
from kernelopt.engine.search.study import Winner
from kernelopt.engine.store.checkout import Checkout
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
            Winner(region, Candidate(found[0].plans[0], "test", "rescheduled"), None)
            for region in kernels
            if (found := find_schedules(region))
        ]

        def stage(winners):
            return patch.stage(net.workspace, Checkout(tmp_path), target, net.capture, winners)

        jury = ModelJury(net.pool.confirmer, net.workspace.clock, net.capture, Settings(), stage)
        confirmation = jury.confirm(winners)
    assert "with the same random draws" in confirmation.model.reason
    [case] = confirmation.cases
    assert net.capture.eager_ms > 0 and case.eager_ms > 0
    assert 0 < case.baseline_busy_ms < 1.1 * case.baseline_ms
    assert min(case.baseline_peak_bytes, case.optimized_peak_bytes, case.eager_peak_bytes) > 2**20
