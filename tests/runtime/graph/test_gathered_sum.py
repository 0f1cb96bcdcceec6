"""The experts' outputs are collected in one kernel, and other sums are left alone."""

import pytest

from tests.runtime.graph.subprocesses import DEVICES, read_results

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gathered-sum")]

REWRITTEN = ("plain", "fp32 weights first", "strided", "masked", "filled with ones", "transformers")
NEAR_MISSES = (
    *("another axis", "keepdim", "joined rows", "weighted columns", "few terms", "changed"),
    "training",
)
APPLIED = {
    **{case: ["fused"] for case in REWRITTEN},
    **{case: [] for case in NEAR_MISSES},
    "dynamic": ["fused", "fused"],  # a static graph, and then a dynamic one
}


@pytest.fixture(scope="module", params=DEVICES)
def results(request):
    return read_results("tests.runtime.graph.gathered_sum", request.param)


@pytest.mark.parametrize("case", APPLIED)
def test_it_is_as_close_to_float64_as_torch(results, case):
    assert results[case] == APPLIED[case]
