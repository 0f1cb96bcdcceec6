import pytest
import torch

from kernelopt.engine.worker.measure import oracle


@pytest.mark.parametrize(
    ("left", "right"), [((32, 16), (2, 16, 8)), ((2, 8, 16), (16, 32)), ((8, 32), (32, 8))]
)
def test_a_grouped_matmul_has_a_float64_form(left, right):
    operands, offsets = (torch.randn(left), torch.randn(right)), torch.tensor([8, 32]).int()
    with oracle.use_float64():
        wide = torch.nn.functional.grouped_mm(*operands, offs=offsets)
    assert wide.dtype == torch.float64
    torch.testing.assert_close(
        wide.float(), torch.nn.functional.grouped_mm(*operands, offs=offsets)
    )
