import pytest

from kernelopt.engine.worker.model import footprint

PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = {built}

    def forward(self, x):
        return x.repeat(4) * {called}

def get_init_inputs():
    return []

def get_inputs():
    return [torch.rand(8)]
"""


@pytest.mark.parametrize(
    "built, called, expected",
    [
        ("2", "self.scale", (128, 2)),
        ("2", "x[0].item()", (128, footprint.MAX_OPERATIONS)),
        ("torch.ones(1).item()", "self.scale", (0, footprint.MAX_OPERATIONS)),
    ],
)
def test_a_model_that_reads_a_value_counts_as_deep(tmp_path, built, called, expected):
    path = tmp_path / f"{tmp_path.name}.py"
    path.write_text(PROBLEM.format(built=built, called=called))
    found = footprint.measure((str(path),))
    assert (*found.largest_bytes, *found.operations) == expected
