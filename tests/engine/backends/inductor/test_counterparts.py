"""Which of a new torch's regions an entry stands for."""

from dataclasses import replace
from pathlib import PurePosixPath

import pytest

from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.backends.inductor.counterparts import find_counterparts
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.core.plan import Buffer, Library, View
from kernelopt.engine.replacements import folders
from kernelopt.engine.store.checkout import Checkout
from tests.support.folders import NET, capture, region, winner

OLD = replace(
    region("a"),
    kernels=("triton_poi_fused_add_relu_3",),
    buffers=(Buffer("float32", 64, True, False, False), Buffer("float32", 64, False, True, True)),
)
RETYPED = replace(OLD, guard="other text", buffers=OLD.buffers[::-1])
RENUMBERED = replace(RETYPED, kernels=("triton_poi_fused_add_relu_4",))
RENAMED = replace(RETYPED, kernels=("triton_poi_fused_add_relu_view_3",), family="other")
RESIZED = replace(RETYPED, buffers=tuple(replace(each, numel=128) for each in OLD.buffers))
UNRELATED = replace(RENAMED, kernels=("triton_poi_fused_gelu_3",))
VIEW = View("p0", "float32", (8, 8), (8, 1))
WITH_A_CALL = replace(RETYPED, library=Library("mm", (VIEW, VIEW), VIEW))


@pytest.fixture
def entry(tmp_path):
    won, checkout = replace(winner("a"), site=RegionSite(OLD, capture())), Checkout(tmp_path)
    after = checkout.patched(patch.build(checkout, NET, capture(), [won]))
    [entry] = folders.entries_in(after, PurePosixPath("kernelopt_replacements"))
    return entry


def find(entries, regions):
    """Return the index of each entry's region. Each region is launched at a place of its own."""
    placed = (replace(each, starts=(at,)) for at, each in enumerate(regions))
    sites = find_counterparts(entries, [RegionSite(each, capture()) for each in placed])
    return [site and site.region.starts[0] for site in sites]


def test_the_likest_region_is_taken_first_and_only_once(entry):
    assert find([entry] * 5, [RENAMED, RENUMBERED, RETYPED, OLD]) == [3, 2, 1, 0, None]


def test_other_shapes_operations_or_calls_mean_that_the_model_has_changed(entry):
    assert find([entry], [RESIZED, UNRELATED, WITH_A_CALL]) == [None]


def test_an_entry_of_format_1_goes_by_its_kernels_names(entry):
    assert find([replace(entry, buffers="")] * 2, [RENUMBERED, RETYPED]) == [1, None]
