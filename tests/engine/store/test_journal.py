import resource

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import TargetResult, Verdict
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Finished, Journal, Trial
from tests.support.properties import examples

VERDICTS = st.none() | st.builds(Verdict, st.just("static"), st.just("failed"), st.text())
TRIALS = st.builds(
    Trial,
    target=st.just("net.py"),
    region=st.just("region"),
    candidate=st.text(min_size=1),
    stage=st.just("screen"),
    proposer=st.text(),
    description=st.text(),
    verdict=VERDICTS,
    time_ms=st.none() | st.floats(0, 1e6),
)
LATER = Trial("net.py", "other region", "later", "gates", "configs", "")
OTHER = Trial("net.py", "region", "other", "screen", "configs", "")
RESULT = TargetResult("net.py", "net.py", "model", "improved", "")


def recalled(journal, trial):
    return journal.trials_of(trial.target).get((trial.region, trial.candidate, trial.stage))


@examples(100)
@given(st.lists(TRIALS, min_size=1, max_size=6, unique_by=lambda t: t.candidate), st.data())
def test_a_cut_at_any_byte_loses_only_the_unfinished_trial(tmp_path_factory, trials, data):
    path = tmp_path_factory.mktemp("journal") / "journal.jsonl"
    journal, ends = Journal(path), []
    for trial in trials:
        journal.append(trial)
        ends.append(path.stat().st_size)
    cut = data.draw(st.integers(0, ends[-1]))
    path.write_bytes(path.read_bytes()[:cut])

    Journal(path).append(LATER)

    reopened = Journal(path)
    expected = [trial if end <= cut else None for trial, end in zip(trials, ends, strict=True)]
    assert [recalled(reopened, trial) for trial in trials] == expected
    assert recalled(reopened, LATER) == LATER


def test_a_write_that_fails_half_way_is_overwritten_by_the_next(tmp_path):
    path = tmp_path / "journal.jsonl"
    journal, limits = Journal(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            journal.append(LATER)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.stat().st_size, recalled(journal, LATER)) == (40, None)
    journal.append(LATER)
    assert recalled(Journal(path), LATER) == LATER


def test_other_sources_void_what_was_recorded(tmp_path):
    journal = Journal(tmp_path / "journal.jsonl")
    journal.begin("one")
    journal.append(LATER)
    patch = {"kept.py": b"\xff\x00", "removed.py": None}
    journal.append(Finished.of(RESULT, None, Checkout(tmp_path), Checkout(tmp_path, patch)))

    same = Journal(tmp_path / "journal.jsonl")
    same.begin("one")
    assert (recalled(same, LATER), same.finished["net.py"].patch) == (LATER, patch)
    same.begin("two")
    changed = Journal(tmp_path / "journal.jsonl")
    assert (recalled(changed, LATER), changed.finished) == (None, {})


def test_a_journal_from_a_later_release_is_refused(tmp_path):
    (tmp_path / "journal.jsonl").write_text('{"version": 2}\n')
    with pytest.raises(BadInput, match="upgrade"):
        Journal(tmp_path / "journal.jsonl")


def write_two_runs(path):
    """Five lines: `LATER` and a result on one set of sources, then another trial on a second."""
    journal = Journal(path)
    journal.begin("one")
    journal.append(LATER)
    journal.append(Finished(RESULT, None, {}))
    journal.begin("two")
    journal.append(OTHER)
    return path.read_bytes().splitlines(keepends=True)


@pytest.mark.parametrize("damage", [b"{oops", b"\0" * 80, b"[]", b'{"version": 1, "trial": 3}'])
@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_a_damaged_line_loses_only_itself(tmp_path, damage, number):
    lines = write_two_runs(path := tmp_path / "journal.jsonl")
    lines[number - 1] = damage + b"\n"
    path.write_bytes(b"".join(lines))
    journal = Journal(path)
    journal.begin("two")
    assert journal.damaged_lines == [number]
    assert (recalled(journal, OTHER), recalled(journal, LATER)) == (OTHER, None)
    assert journal.finished == {}


def test_a_finished_target_is_reused_only_on_the_patch_that_it_extended(tmp_path):
    first = Checkout(tmp_path, {"manifest.json": b"one", "one.py": b"1"})
    second = Finished.of(RESULT, None, first, first.patched({"manifest.json": b"one, two"}))
    assert second.patch == {"manifest.json": b"one, two"}
    assert (second.fits(first), second.fits(Checkout(tmp_path))) == (True, False)


def test_a_finished_target_is_not_reused_over_a_file_that_was_saved_since(tmp_path):
    (tmp_path / "layers.py").write_text("old\n")
    before = Checkout(tmp_path)
    finished = Finished.of(RESULT, None, before, before.patched({"layers.py": b"old\nline\n"}))
    assert finished.fits(Checkout(tmp_path))
    (tmp_path / "layers.py").write_text("new\n")
    assert not finished.fits(Checkout(tmp_path))
