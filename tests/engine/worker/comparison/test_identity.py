"""What an operator is taken for. The meta device stands for the GPU."""

import pytest
import torch

from kernelopt.engine.worker.comparison import identity
from kernelopt.engine.worker.system import device

ATEN = torch.ops.aten
ON_GPU, ON_HOST = torch.empty(8, device="meta"), torch.empty(8)


@pytest.mark.parametrize(
    ("operator", "given", "result", "kind"),
    [
        (ATEN._scaled_dot_product_efficient_attention, ON_GPU, (ON_GPU, ON_HOST), "attention"),
        (ATEN._to_copy, ON_GPU, ON_HOST, "sync"),
        (ATEN._to_copy, ON_HOST, ON_GPU, "copy"),
        (ATEN._local_scalar_dense, ON_GPU, 1.0, "sync"),
        (ATEN._local_scalar_dense, ON_HOST, 1.0, "kernel"),
        (ATEN._foreach_neg_, ON_GPU, None, "kernel"),
    ],
)
def test_only_a_read_of_the_gpus_result_is_a_sync(monkeypatch, operator, given, result, kind):
    monkeypatch.setattr(device, "current", lambda: ON_GPU.device)

    assert identity.describe_operator(operator.default, (given,), result).kind == kind
