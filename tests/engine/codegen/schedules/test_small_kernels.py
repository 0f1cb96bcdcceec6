"""What deep models repeat: tiny independent launches, a gathered bias, a pooled activation."""

import pytest

from kernelopt.engine.backends.inductor.proposers.horizontal_fusion import fuse_horizontally
from kernelopt.engine.codegen.ir import Unsupported
from kernelopt.engine.codegen.schedules import gather_table, split_reduction
from tests.engine.codegen.support import passing
from tests.support.engine import captured_source
from tests.support.recipes import rebuild_all

pytestmark = pytest.mark.xdist_group("small kernels")

MODEL = """
import torch
from torch._dynamo import graph_break
from torch._inductor.test_operators import realize

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for number in range(5):
            self.register_buffer(f"count{number}", torch.tensor(number))

    def forward(self, weight, partial, vector, scores, table, places, long):
        for count in self.buffers():
            count += 1
        graph_break()
        apart = weight.permute(0, 2, 1).contiguous(), partial.sum(0), vector.tan()
        graph_break()
        chained = realize(vector.sin())[:, None] * partial[:, 0]
        graph_break()
        attention = (scores + table[places]).softmax(-1)
        graph_break()
        padded = torch.nn.functional.pad(scores * table[places], (0, 5, 0, 1))
        graph_break()
        peaks = (scores - table[places]).amax(-1)
        graph_break()
        shifted = long + 1
        return apart, chained, attention, padded, peaks, shifted, shifted.cos().mean(1)

def build():
    shapes = [(5, 70, 9), (13, 37), (2500,), (5, 7, 11), (19,), (3, 1300)]
    weight, partial, vector, scores, table, long = map(torch.randn, shapes)
    return Net(), (weight, partial, vector, scores, table, torch.randint(19, (7, 11)), long)
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        yield net


def longest_with(net, operation):
    regions = (r for r in net.capture.regions if operation in " ".join(r.kernels))
    return max(regions, key=lambda region: len(region.kernels))


def test_independent_launches_with_grids_of_their_own_become_one(net):
    region = longest_with(net, "tan")
    plan = fuse_horizontally(region)
    assert (len(region.kernels), len(plan.steps)) == (3, 1)
    verdict = net.try_plan(region, plan)
    assert verdict.passed, verdict.reason


def test_launches_that_feed_each_other_do_not(net):
    region = longest_with(net, "sin")
    assert len(region.kernels) == 2
    with pytest.raises(Unsupported):
        fuse_horizontally(region)


def test_occurrences_that_overlap_count_once(net):
    assert len(net.region("add", "add").starts) == 2


@pytest.mark.slow
def test_the_patched_model_counts_as_the_baseline_does(net):
    region = net.region("add", "add")
    verdict = net.stage([net.winner(region, fuse_horizontally(region))]).check_model()
    assert verdict.passed and "exactly equal" in verdict.reason


@pytest.mark.parametrize("operation, entries", [("softmax", 77), ("pad", 128), ("amax", 77)])
def test_a_gather_that_every_sample_repeats_is_made_once(net, monkeypatch, operation, entries):
    monkeypatch.setattr(gather_table, "MIN_USES", 5)
    plan = passing(net, longest_with(net, operation), "gather-table")
    table, rest = plan.source.split("def kernelopt_")[1:]
    assert "tl.device_assert" in table and "tl.device_assert" not in rest
    assert [scratch.numel for scratch in plan.scratch] == [str(entries)]


@pytest.mark.parametrize(
    "rule, parameters", [("row-reduction", {"persistent": False}), ("split-reduction", {})]
)
def test_a_row_is_stored_while_it_is_reduced(net, monkeypatch, rule, parameters):
    monkeypatch.setattr(split_reduction, "MIN_ROW", 256)
    monkeypatch.setattr(split_reduction, "MIN_CHUNK_ELEMENTS", 256)
    plan = passing(net, longest_with(net, "mean"), rule, **parameters)
    assert plan.source.count("tl.load") == len(plan.steps)


def test_every_candidate_is_rebuilt_from_its_recipe(net):
    assert "horizontal-fusion" in rebuild_all(net, net.capture.regions)
