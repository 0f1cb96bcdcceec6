"""A doubled image is convolved at its original size, and any other is left alone."""

import pytest

from tests.runtime.graph.subprocesses import DEVICES, read_results

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("upsampled-convolution")]

REWRITTEN = ("plain", "by size, no bias", "exact", "not finite", "autocast")
NEAR_MISSES = (
    *("bilinear", "nearly doubled", "one axis", "unpadded", "strided", "dilated", "pointwise"),
    *("changed", "fp16 accumulation", "training"),
)
APPLIED = {
    **{case: ["products"] for case in REWRITTEN},
    **{case: [] for case in NEAR_MISSES},
    "any batch": ["products", "products"],  # a static graph, and then a dynamic one
}


@pytest.fixture(scope="module", params=DEVICES)
def results(request):
    return read_results("tests.runtime.graph.upsampled", request.param)


@pytest.mark.parametrize("case", APPLIED)
def test_it_is_as_close_to_float64_as_torch(results, case):
    assert results[case] == APPLIED[case]


def test_the_result_is_rounded_only_once_also_where_bands_meet(results):
    assert results["error in bands"] == pytest.approx(1, abs=0.001)
