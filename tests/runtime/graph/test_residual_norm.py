"""A pre-norm block under autocast trains with one kernel each way, and others are left alone."""

import pytest

from tests.runtime.graph.subprocesses import DEVICES, read_results

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("residual-norm")]

NEAR_MISSES = (
    *("fp32", "inference", "scaled branch", "scaled sum", "scale first", "broadcast", "no shift"),
    "second derivative",
)
APPLIED = {
    "plain": ["fused"],
    "stacked": ["fused", "fused"],
    "dynamic": ["fused", "fused"],  # a static graph, and then a dynamic one
    **{case: [] for case in NEAR_MISSES},
}


@pytest.fixture(scope="module", params=DEVICES)
def results(request):
    return read_results("tests.runtime.graph.residual_norm", request.param)


@pytest.mark.parametrize("case", APPLIED)
def test_it_is_as_close_to_float64_as_torch(results, case):
    assert results[case] == APPLIED[case]
