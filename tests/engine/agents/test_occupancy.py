import pytest

from kernelopt.engine.agents.occupancy import occupancy
from kernelopt.engine.core.measurements import Resources
from tests.engine.agents.toy import CARD


@pytest.mark.parametrize(
    "warps, registers, shared, share",
    [(4, 32, 0, 1), (1, 16, 0, 0.5), (8, 40, 0, 0.75), (4, 255, 0, 0.125), (4, 32, 100_000, 0.125)],
)
def test_occupancy_is_set_by_the_scarcest_resource(warps, registers, shared, share):
    assert occupancy(Resources(warps, registers, 0, shared), CARD) == share
