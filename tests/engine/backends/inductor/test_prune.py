"""What a later run keeps, displaces and removes. Captures and times are given."""

from dataclasses import replace
from pathlib import PurePosixPath

import pytest

from kernelopt.engine.backends.inductor import patch, prune
from kernelopt.engine.backends.inductor.existing import ExistingReplacements
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.core.plan import Library, View
from kernelopt.engine.core.types import Environment, Job, Stale, Target, TargetResult
from kernelopt.engine.replacements import folders
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal
from tests.support.folders import H200, NET, add, capture, commit, region, winner
from tests.support.local_repo import FACTORY
from tests.support.stopwatch import Stopwatch

FOLDER = PurePosixPath("kernelopt_replacements")
RENAMED = Target("net.py:make", "net.py", factory="make")
H100, A100 = replace(H200, gpu="H100"), replace(H200, gpu="A100", capability=80)
UPGRADED, NO_GPU = replace(H200, torch="2.14.1"), Environment("2.13.0", "3.7.1", "3.11")


def held(checkout):
    entries = folders.entries_in(checkout, FOLDER)
    assert all(checkout.read(str(FOLDER / entry.file)) for entry in entries)
    return sorted((e.guard, e.description, e.gpu, e.target.factory) for e in entries)


@pytest.fixture
def root(tmp_path):
    commit(tmp_path / "repo", {"net.py": FACTORY.encode()})
    add(tmp_path / "repo", "a", "b")
    return tmp_path / "repo"


def sweep(root, *runs, on=H200, stale=()):
    """Each run is a target, what it launches (None if it does not run), and its exit code."""
    job = Job(str(root), tuple(run[0] for run in runs), head_sha="0" * 40, stale=stale)
    path, checkout, results = root.with_name("journal"), Checkout(root), []
    path.unlink(missing_ok=True)
    pruner = prune.FolderPruner(job, checkout, Journal(path))
    for target, regions, exit_code in runs:
        checkout = pruner.without_refused(target, checkout)
        if regions is not None:
            pruner.survey(target, capture(*regions, on=on), 0)
        results.append(
            TargetResult(target.name, target.path, "model", "kept", "", exit_code=exit_code)
        )
    resumed = prune.FolderPruner(job, checkout, Journal(path))
    checkout, retired = resumed.sweep(checkout, results, lambda: on)
    checkout = checkout.trimmed()
    assert prune.is_removal(Checkout(root).read, checkout.patch)
    return checkout, retired


@pytest.mark.parametrize("stale", [(), (Stale(NET.name, str(FOLDER), "H200", (), "b is gone"),)])
def test_a_run_or_a_refresh_removes_only_what_no_longer_applies(root, stale):
    checkout, [retired] = sweep(root, (NET, ["a", "c"], 0), stale=stale)
    assert held(checkout) == [("a", "old", "H200", "build")]
    assert retired.kernels == ("b",) and checkout.read(retired.file)  # "a" has the same code


def test_a_kernel_file_goes_with_the_last_entry_of_any_target_that_needs_it(root):
    add(root, "c", "d", name="new")
    add(root, "e", name="new", target=RENAMED)
    checkout, [first, _] = sweep(root, (NET, ["a", "b"], 0))
    assert checkout.read(first.file)
    checkout, _ = sweep(root, (NET, ["a", "b"], 0), (RENAMED, [], 0))
    assert checkout.patch[first.file] is None and len(held(checkout)) == 2


@pytest.mark.parametrize("regions, on", [(["c"], H200), (["a", "b"], UPGRADED)])
def test_the_last_removal_takes_the_folder_and_its_line(root, regions, on):
    checkout, _ = sweep(root, (NET, regions, 0), on=on)
    left = checkout.lay_out(root.with_name("after"))
    assert {f.name: f.read_text() for f in left.rglob("*") if f.is_file()} == {"net.py": FACTORY}


@pytest.mark.parametrize(
    "run, on",
    [
        ((NET, ["a", "b"], 0), H200),
        ((NET, ["c"], 3), H200),
        ((NET, None, 2), H200),
        ((RENAMED, ["c"], 0), H200),
        ((NET, ["c"], 0), H100),
        ((NET, ["c"], 0), NO_GPU),
        ((replace(NET, skip_reason=prune.GONE), None, 0), NO_GPU),
    ],
    ids=["current", "undecided", "failed", "not run", "other card", "no GPU", "gone, no GPU"],
)
def test_what_is_current_or_could_not_be_judged_stays(root, run, on):
    assert sweep(root, run, on=on) == (Checkout(root), ())


def test_a_renamed_target_keeps_what_still_applies(root):
    (root / "net.py").write_text((root / "net.py").read_text().replace("build", "make"))
    gone = (replace(NET, skip_reason=prune.GONE), None, 0)
    assert held(sweep(root, gone, (RENAMED, ["a"], 0))[0]) == [("a", "old", "H200", "make")]
    assert not sweep(root, gone, (RENAMED, None, 2))[0].patch


def test_an_entry_passes_to_another_target_that_uses_it(root):
    checkout, _ = sweep(root, (RENAMED, ["b"], 0), (NET, ["a"], 0))
    assert [(guard, owner) for guard, *_, owner in held(checkout)] == [
        ("a", "build"),
        ("b", "make"),
    ]


def test_cards_live_side_by_side_and_each_removes_only_its_own(root):
    add(root, "a", on=A100, name="other")
    add(root, "a", on=replace(H100, torch="2.14.1"))  # the same code, so the same file
    assert len(held(Checkout(root))) == 4
    stale = Stale(NET.name, str(FOLDER), "H200", (), "it no longer wins", failed_a_gate=True)
    checkout, retired = sweep(root, (NET, ["a", "b"], 0), stale=(stale,))
    assert held(checkout) == [("a", "old", "H100", "build"), ("a", "other", "A100", "build")]
    assert [each.reason for each in retired] == ["it no longer wins"] * 2


def existing(root, captured):
    sites = [RegionSite(each, captured) for each in captured.regions]
    return ExistingReplacements(Checkout(root), NET, captured, sites)


def open_regions(replacements):
    return [site.region for site in replacements.open_sites()]


def contest(root, found, on=H200):
    """The earlier plans take 5 ms."""
    captured = capture("a", "b", "c", "bc", on=on)
    before = existing(root, captured)
    before.measure(Stopwatch(None, captured, lambda _: 5.0))
    winners = before.contest([winner(*each, "new") for each in found.items()])
    saved_ms = sum(each.saving_ms for each in winners) - before.displaced_ms
    after = Checkout(root).patched(patch.build(Checkout(root), NET, captured, winners))
    entries = [e for e in folders.entries_in(after, FOLDER) if e.is_for_versions(on)]
    return {entry.guard: entry.description for entry in entries}, saved_ms


@pytest.mark.parametrize(
    "found, expected, saved_ms",
    [
        ({}, {"a": "old", "b": "old"}, 0),
        ({"a": 7.0, "b": 4.95, "c": 8.0}, {"a": "old", "b": "old", "c": "new"}, 2),
        ({"b": 3.0}, {"a": "old", "b": "new"}, 2),
        ({"bc": 16.0}, {"a": "old", "b": "old"}, 0),
        ({"bc": 9.0}, {"a": "old", "bc": "new"}, 6),
    ],
    ids=["not found again", "slower or level", "faster", "slower fusion", "faster fusion"],
)
def test_a_replacement_stays_until_it_is_beaten(root, found, expected, saved_ms):
    assert contest(root, found) == (expected, saved_ms)


def test_under_a_new_torch_the_old_plans_compete_again(root):
    assert contest(root, {"b": 3.0}, UPGRADED) == ({"a": "old", "b": "new"}, 12)


def test_a_run_that_keeps_library_calls_leaves_one_that_was_taken_over(root):
    job, journal = Job(str(root), (NET,)), Journal(root.with_name("journal"))
    pruner, checkout = prune.FolderPruner(job, Checkout(root), journal), Checkout(root)
    keeping = replace(capture("a", "bc"), library_regions=(region("b"),))
    pruner.survey(NET, keeping, 2)
    assert open_regions(existing(root, keeping)) == [region("a")]
    kept = TargetResult(NET.name, NET.path, "model", "kept", "")
    assert pruner.sweep(checkout, [kept], lambda: H200) == (checkout, ())


def keeps(root, launched):
    """Whether a run removes nothing, if the model launches only that region now."""
    checkout, journal = Checkout(root), Journal(root / "journal")
    pruner = prune.FolderPruner(Job(str(root), (NET,)), checkout, journal)
    pruner.survey(NET, replace(capture(), regions=(launched,)), 0)
    kept = TargetResult(NET.name, NET.path, "model", "kept", "")
    return pruner.sweep(checkout, [kept], lambda: H200) == (checkout, ())


def holding_only(root, replaced):
    commit(root, {"net.py": FACTORY.encode()})
    winners = [replace(winner("a"), site=RegionSite(replaced, capture()))]
    commit(root, patch.build(Checkout(root), NET, capture(), winners))
    [entry] = folders.entries_in(Checkout(root), FOLDER)
    return entry


def test_calls_that_share_a_guard_are_told_apart_by_their_shapes(tmp_path):
    views = [View("p0", "float32", (rows, 8), (8, 1)) for rows in (4, 16)]
    small, large = (replace(region("a"), library=Library("mm", (v, v), v)) for v in views)
    entry = holding_only(tmp_path, large)
    assert folders.regions_served(entry, replace(capture(), regions=(small, large))) == [large]
    assert keeps(tmp_path, large) and not keeps(tmp_path, small)


def test_a_larger_case_does_not_retire_what_serves_the_others(tmp_path):
    small = replace(region("a"), sizes=(4,))
    large = replace(small, sizes=(16,), starts=(1,), smaller=(small,))
    entry = holding_only(tmp_path, small)
    assert folders.regions_served(entry, replace(capture(), regions=(large,))) == [small]
    assert keeps(tmp_path, large)
    assert not keeps(tmp_path, replace(large, smaller=(replace(small, starts=()),)))


def test_launches_that_another_gpu_has_replaced_are_not_searched(root):
    before = existing(root, capture("a", "b", "bc", "c", on=H100))
    assert open_regions(before) == [region("c")]


def test_a_smaller_gpu_of_the_same_capability_searches_for_itself(root):
    found = capture("a", "b", on=replace(H200, gpu="H200 MIG 1g.18gb", multiprocessors=16))
    before = existing(root, found)
    assert (before.count, set(open_regions(before))) == (0, set(found.regions))


def test_an_entry_without_an_sm_count_holds_for_its_own_gpu_alone(root):
    [entry, _] = folders.entries_in(Checkout(root), FOLDER)
    older = replace(entry, multiprocessors=None)
    assert [older.is_for_gpu(gpu) for gpu in (H200, H100, A100)] == [True, False, False]


@pytest.mark.parametrize(
    "source, is_gone",
    [
        (None, True),
        ("def make(): return builder.build()", True),
        ("from lib import build", False),
        ("from lib import *", False),
        ("if x:\n    build = 1", False),
        ("def make(:", False),
    ],
)
def test_a_target_is_gone_only_for_certain(source, is_gone):
    assert folders.is_gone(NET, lambda _: source and source.encode()) == is_gone


@pytest.mark.parametrize(
    "pattern, edit",
    [
        ("net.py", lambda old: old + b"import os\n"),
        ("net.py", lambda old: None),
        ("*/runtime/folder.py", lambda old: old + b"import os\n"),
        ("*/kernels/add*.py", lambda old: old + b"import os\n"),
        ("*/.gitattributes", lambda old: old + b"* linguist-generated\n"),
        ("*/targets/*.json", lambda old: old.replace(b'"guard": "a"', b'"guard": "z"')),
    ],
)
def test_a_patch_that_does_more_is_no_removal(root, pattern, edit):
    [file] = root.glob(pattern)
    changes = {str(file.relative_to(root)): edit(file.read_bytes())}
    assert not prune.is_removal(Checkout(root).read, changes)
