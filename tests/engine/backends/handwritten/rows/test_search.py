"""An edit's range of rows is found by replaying its function at other sizes, with real workers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelopt.engine import config
from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.backends.handwritten.edits import guards, removal, staleness
from kernelopt.engine.backends.handwritten.rows import plan, search
from kernelopt.engine.backends.handwritten.staged import StagedEdits
from kernelopt.engine.backends.handwritten.triton import earlier
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.recording import Case, Edit
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.search.evaluator import Evaluator
from kernelopt.engine.search.site import Winner
from kernelopt.engine.store.checkout import Checkout
from tests.support.kernels import Recorded, examine, tuner_of

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("rows")]

ZOO = Path(__file__).resolve().with_name("zoo")
SOURCE = (ZOO / "ops.py").read_text()
WARPS = Edit("test", "", {"num_warps": 1})
HALF_THE_PROGRAMS = Edit("test", "", {"BLOCK": 512}, (1,))


class Zoo(Recorded):
    def __init__(self, workspace, commands):
        commands.expand([config.command_target("python bench.py")])
        super().__init__(workspace, commands)

    def sites(self, function, source=None):
        calls = (call for call in self.commands.calls if call.function == function)
        largest_first = sorted(calls, key=lambda call: -call.nbytes)
        return [self.site(Case(call, call.launches[0]), source) for call in largest_first]


@pytest.fixture(scope="module")
def zoo(no_gpu):
    clock = Clock(1800, lambda _: None)
    with open_workspace(ZOO, Host(), clock) as workspace, Commands(workspace) as commands:
        yield Zoo(workspace, commands)


@pytest.fixture(autouse=True)
def slow_counts(monkeypatch):
    """The interpreter has no clock, so an edit loses only at the counts that a test adds here."""
    slow = set()
    monkeypatch.setattr(search, "time_resized", lambda _, replay: replay.resizing.rows not in slow)
    return slow


@pytest.fixture
def examined(monkeypatch):
    """Gate 2 takes seconds in the interpreter, so tests of the other steps only note its counts."""
    counts = []
    monkeypatch.setattr(search._Search, "_is_right", lambda _, edit, n: not counts.append(n))
    return counts


def span(widened):
    return (rows := widened.edit.rows) and (rows.low, rows.high)


def widen_all(sites, edits, tuned=(), spare_s=600):
    winners = [Winner(site, edit, None) for site, edit in zip(sites, edits, strict=True)]
    return [*plan.widen_all(winners, [*sites, *tuned], spare_s).values()]


@pytest.fixture(scope="module")
def shifted(zoo):
    site = zoo.sites("shift")[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "time_resized", lambda _, replay: replay.resizing.rows >= 8)
        widened = search.widen(site, HALF_THE_PROGRAMS, [])
    winner = Winner(site, HALF_THE_PROGRAMS, examine(site, HALF_THE_PROGRAMS))
    recorded = [each.case for each in zoo.sites("shift")]
    staged = StagedEdits(
        Evaluator(site.context), Checkout(ZOO), [winner], {site: widened}, [], recorded
    )
    return widened, staged, staged.checkout.read("ops.py").decode()


def test_batch_and_sequence_count_together_and_gate_3_sees_the_range(shifted):
    widened, staged, _ = shifted
    assert span(widened) == (8, 128)
    assert staged.check_model().passed
    assert len(staged.examinations) == 3  # a ragged count, and both recorded calls


USE = """
import ops, torch
for shape in [(1, 1, 12), (7, 12), (8, 12), (3, 11, 12), (128, 12), (129, 12), (64, 13), ()]:
    x = torch.randn(shape)
    ops._kernelopt_cache.clear()
    assert torch.equal(ops.shift(x), x + 1)
"""


def test_the_patched_file_takes_the_edit_inside_the_range_and_says_so(shifted, tmp_path):
    (tmp_path / "ops.py").write_text(shifted[2])
    env = {**os.environ, "TRITON_INTERPRET": "1", "KERNELOPT_REPORT": "1"}
    done = subprocess.run([sys.executable, "-c", USE], cwd=tmp_path, env=env, capture_output=True)
    assert not done.returncode, done.stderr
    said = [line for line in done.stderr.decode().splitlines() if line.startswith("kernelopt: ops")]
    assert [line.endswith(" ran") for line in said] == [0, 0, 1, 1, 1, 0, 0, 0]


def test_a_later_run_knows_the_range_and_can_renew_or_remove_it(zoo, shifted):
    text = shifted[2]
    [guard] = guards.find("ops.py", text)
    assert all(guard.is_for(site.case) for site in zoo.sites("shift"))
    assert not guard.is_for(zoo.sites("shift_by_size")[0].case)
    assert removal.remove(text, [0]) == SOURCE
    [finding] = staleness.judge_by_text(Checkout(ZOO).patched({"ops.py": text.encode()}), "ops.py")
    assert finding.status != "stale"
    site = zoo.sites("shift")[0]
    site.retired = [finding]
    [[again]] = earlier.propose(tuner_of(site))
    assert again.id == HALF_THE_PROGRAMS.id


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("shift_by_size", (8, 32)),  # another block below, and another branch above
        ("shift_at_once", None),  # each count has its own constexpr
        ("weigh", (2, 64)),  # as many rows as columns
        ("gather", (2, 64)),
        ("number", (2, 64)),
        ("add_position", (2, 64)),  # the sequence alone
    ],
)
def test_the_range_ends_where_the_launch_stops_following_the_rows(
    zoo, examined, function, expected
):
    widened = search.widen(zoo.sites(function)[0], WARPS, [])
    assert span(widened) == expected
    assert not expected or {*expected, expected[0] + 1, expected[1] - 1} <= {*examined}
    if function == "weigh":
        facts = widened.edit.rows.facts
        assert {key for key in facts if "rows" in facts[key]} == {"x", "by_row", "out", "n_rows"}


def test_an_edit_that_is_wrong_only_at_ragged_counts_stays_exact(zoo):
    [site], edit = zoo.sites("double_"), Edit("test", "", {"BLOCK": 16}, (2,))
    assert examine(site, edit).passed
    assert search.widen(site, edit, []).edit == edit


def test_a_body_that_knows_the_recorded_size_is_never_used_above_it(zoo):
    [site] = zoo.sites("gather")
    edit = Edit("test", "", body=site.body.replace("arange(0, 64)", "arange(0, 16)"))
    assert span(search.widen(site, edit, [])) == (2, 16)


def test_a_body_s_grid_is_not_scaled_by_a_ratio_that_rounding_has_changed(zoo, slow_counts):
    """6 blocks of 64 stand for 2 of 256. At 17 to 21 rows, 3 blocks would stand for 1."""
    site = zoo.sites("shift")[0]
    body = site.body.replace("* BLOCK", "* 64").replace("0, BLOCK", "0, 64")
    slow_counts.add(64)
    assert span(search.widen(site, Edit("test", "", grid=(6,), body=body), [])) is None


def test_a_heuristic_may_turn_at_any_count_so_only_options_get_a_range(zoo, examined):
    [site] = zoo.sites("fill_")
    assert span(search.widen(site, Edit("test", "", {"BLOCK": 64}), [])) is None
    assert span(search.widen(site, WARPS, [])) == (2, 80)


def test_the_range_stops_where_the_edit_loses_or_memory_ends(
    zoo, examined, slow_counts, monkeypatch
):
    site = zoo.sites("shift")[0]
    slow_counts.update([4, 9])
    monkeypatch.setattr(search, "MAX_BYTES", 3 * site.case.call.nbytes)
    assert span(search.widen(site, WARPS, [])) == (16, 64)


def test_no_two_guards_of_a_launch_share_a_count(zoo, examined):
    large, small = sites = zoo.sites("shift")
    other = Edit("test", "", {"num_warps": 2})
    assert [*map(span, widen_all(sites, [WARPS, other]))] == [(17, 128), (2, 16)]
    assert [*map(span, widen_all(sites, [WARPS, WARPS]))] == [(2, 128)]
    assert [*map(span, widen_all([small], [other], tuned=[large]))] == [(2, 31)]
    merged = small.replay(widen_all([small], [other], tuned=[large])[0].edit).candidate
    assert [*map(span, widen_all(zoo.sites("shift", merged)[:1], [WARPS]))] == [(32, 128)]


def test_with_no_time_the_guard_stays_exact_and_a_resumed_run_repeats_nothing(zoo, examined):
    sites = zoo.sites("shift_by_size")
    assert [*map(span, widen_all(sites, [WARPS], spare_s=1))] == [None] and not examined
    found = widen_all(sites, [WARPS])
    examined.clear()
    assert widen_all(sites, [WARPS]) == found and span(found[0]) and not examined
