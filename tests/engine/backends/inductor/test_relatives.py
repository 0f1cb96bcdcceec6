"""One draft of the agents serves each size at which a model does the same work."""

from dataclasses import replace

import pytest

from kernelopt.engine.backends.inductor import headroom, relatives
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import Library, Pointer, View
from kernelopt.engine.search.site import Winner
from kernelopt.engine.store.journal import Journal
from tests.engine.agents.toy import CARD
from tests.engine.backends.inductor.test_plan_text import region
from tests.support import fake_llm
from tests.support.cli import kernelopt
from tests.support.fake_llm import draft


def stage(name, start, time_ms, shape=(8, 4), stride=(4, 1), **changes):
    pointers = tuple(Pointer(at, 0, shape, stride) for at in range(2))
    fields = {"family": "abs", "sizes": (), "pointers": pointers} | changes
    return replace(region(name, start, 1, time_ms), **fields)


def make_sites(*regions):
    capture = Capture(CARD, "", "", regions, time_ms=sum(it.time_ms for it in regions))
    return [RegionSite(each, capture) for each in regions]


def convolution(groups, padding=3):
    view = View.make_contiguous("p0", "float16", (1, groups, 8, 8))
    return Library("convolution", (view, view), view, (), {"groups": groups, "padding": padding})


@pytest.mark.parametrize(
    "other, is_relative",
    [
        (stage("wider", 1, 3.0, (4, 16), (16, 1)), True),
        (stage("overlapping", 0, 3.0), False),
        (stage("transposed", 1, 3.0, (4, 16), (1, 4)), False),
        (stage("broadcast", 1, 3.0, (1, 16), (16, 1)), False),
        (stage("of another family", 1, 3.0, family="neg"), False),
        (stage("dynamic", 1, 3.0, sizes=(8,)), False),
    ],
    ids=lambda value: getattr(value, "guard", ""),
)
def test_a_relative_differs_only_in_its_sizes(other, is_relative):
    first, second = make_sites(stage("first", 0, 4.0), other)
    assert relatives.group([first, second])[0] == [first, *[second] * is_relative]


def test_a_relative_of_a_convolution_may_have_other_groups_but_no_other_padding():
    calls = convolution(96), convolution(192), convolution(192, padding=1)
    regions = (stage(str(at), at, None, library=call) for at, call in enumerate(calls))
    capture = Capture(CARD, "", "", tuple(regions))
    first, wider, padded = (RegionSite(each, capture) for each in capture.regions)
    assert relatives.group([first, padded, wider]) == [[first, wider], [padded]]


def test_relatives_together_outrank_a_costlier_region_and_the_finished_are_left_out():
    stages = (stage(f"stage {at}", at, time_ms) for at, time_ms in enumerate([3.0, 4.0, 3.5, 9.0]))
    *sites, finished, lone = make_sites(*stages, stage("lone", 4, 6.0, family="neg"))
    winners = [Winner(finished, None, None, baseline_ms=9.0, time_ms=1.0)]
    every = [*sites, finished, lone]
    assert headroom.choose(lone.capture, every, winners) == [sites[1], lone]
    assert headroom.find_relatives(sites[1], every, winners) == [sites[2], sites[0]]


def test_the_agents_get_one_region_of_a_form_however_many_there_are():
    sites = make_sites(*(stage(f"stage {at}", at, 30.0 - at) for at in range(18)))
    assert headroom.choose(sites[0].capture, sites, []) == sites[:1]
    assert headroom.find_relatives(sites[0], sites, []) == sites[1:9]


MODEL = """
import torch

class Net(torch.nn.Module):
    def forward(self, early, late):
        return early.abs().sum(1), late.abs().sum(1)

def build():
    return Net(), (torch.randn(12, 24), torch.randn(6, 40))
"""
ANY_SIZE = """\
@triton.jit
def add_magnitudes(rows, sums, LENGTH: tl.constexpr, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(sums + row, tl.sum(tl.abs(tl.load(rows + row * LENGTH + at, at < LENGTH, 0.0))))

def launch(p0, p1):
    count, length = p0.shape
    add_magnitudes[(count,)](p0, p1, length, next_power_of_2(length), num_warps=tune(1, 2))
"""


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpu")
@pytest.mark.parametrize(
    "code, served",
    [
        (ANY_SIZE, 2),
        (ANY_SIZE.replace("p0.shape", "12, 24  # p0.shape"), 1),
        (ANY_SIZE.replace("next_power_of_2(length)", "32"), 1),
    ],
    ids=["for any size", "for one size", "wrong at the other size"],
)
def test_a_winning_draft_replaces_each_relative_at_which_it_passes(
    monkeypatch, tmp_path, code, served
):
    (tmp_path / "net.py").write_text(MODEL)
    with fake_llm.start(monkeypatch) as llm:
        llm.script["executor"] = [draft(code)]
        flags = "--llm", "any", "--out", tmp_path / "run"
        _, result = kernelopt("optimize", f"{tmp_path}/net.py:build", *flags)
    [target], [asked] = result["targets"], llm.asked("executor")
    assert "p0: [6, 40]\np1: [6]" in asked
    assert target["reason"].startswith("2 replacements passed gates 1 to 3"), target
    trials = Journal(tmp_path / "run/journal.jsonl").trials_of(target["name"]).values()
    assert sum(each.proposer == "agents" and each.passed for each in trials) == served
