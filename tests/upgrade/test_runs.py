"""Run directories, replacement folders and tuning memories that the first release wrote."""

import dataclasses
import hashlib
import json
import re
import shutil
from pathlib import Path, PurePosixPath

import pytest
import torch

from kernelopt.engine.agents import prompt
from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Candidate, LaunchPlan
from kernelopt.engine.core.types import Recipe, Target
from kernelopt.engine.replacements import folders
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal
from kernelopt.engine.store.rundir import RunDirectory
from kernelopt.engine.store.tuning_cache import CacheKey, TuningCache
from tests.support.cli import kernelopt

pytestmark = pytest.mark.usefixtures("no_gpu")

TESTS = Path(__file__).parents[1]
RELEASED = TESTS / "released"
FINISHED = RunDirectory(RELEASED / "finished-run")
FOLDER = PurePosixPath("kernelopt_replacements")


def is_within(stored, loaded):
    """Whether every stored value is there still. Later releases may add fields."""
    if isinstance(stored, dict):
        return all(key in loaded and is_within(stored[key], loaded[key]) for key in stored)
    if isinstance(stored, list):
        return len(stored) == len(loaded) and all(map(is_within, stored, loaded))
    return stored == loaded


def opens_whole(file, loaded):
    return is_within(json.loads(file.read_text()), codec.encode(loaded))


def trials(journal, stage):
    lines = map(json.loads, journal.read_text().splitlines())
    return [line["trial"] for line in lines if line.get("trial", {}).get("stage") == stage]


def repeats_none(journal, screened):
    """Whether the earlier screenings are still there, and no candidate was screened twice."""
    now = trials(journal, "screen")
    return now[: len(screened)] == screened and len({it["candidate"] for it in now}) == len(now)


def find_config(trial):
    return re.findall(r"(?:BLOCK|num_warps)=\d+", trial["description"])


@pytest.fixture
def project(tmp_path):
    root = shutil.copytree(RELEASED / "project", tmp_path / "project")
    shutil.copy(TESTS / "support" / "pretend_gpu.py", root)
    return root


def test_a_finished_run_opens_whole_and_is_known_to_predate_todays_gates():
    assert opens_whole(FINISHED.path / "job.json", FINISHED.read_job())
    assert opens_whole(FINISHED.path / "result.json", FINISHED.read_result())
    assert "net.py" in FINISHED.read_patch()
    assert FINISHED.read_result().needs_regating


@pytest.mark.parametrize("journal", [FINISHED.journal, TESTS / "recorded/run/journal.jsonl"])
def test_a_journal_keeps_its_screenings_and_none_of_the_older_gates_verdicts(journal):
    loaded, screened = Journal(journal), trials(journal, "screen")
    found = loaded.trials_of(screened[0]["target"]).values()
    assert is_within(screened, [codec.encode(trial) for trial in found])
    assert (loaded.damaged_lines, loaded.finished) == ([], {})


def test_a_half_finished_run_keeps_its_trials_and_gates_the_code_that_ships(project, tmp_path):
    """Its rules write other text now, which no trial of the old text may answer for."""
    run = RunDirectory(shutil.copytree(RELEASED / "half-finished-run", tmp_path / "run"))
    screened, [gated] = trials(run.journal, "screen"), trials(run.journal, "gates")
    code, result = kernelopt("optimize", "--resume", run.path, "--root", project)
    assert (code, result["targets"][0]["outcome"]) == (0, "improved")
    assert repeats_none(run.journal, screened)
    old, new = trials(run.journal, "gates")
    assert old == gated and find_config(new) == find_config(old)
    assert new["candidate"] in [each["candidate"] for each in trials(run.journal, "screen")]
    assert not run.read_result().needs_regating


def resume_finished(project, tmp_path, change):
    """Resume the finished run on a pretend GPU whose source is changed."""
    run, gpu = RunDirectory(tmp_path / "run"), project / "pretend_gpu.py"
    shutil.copytree(FINISHED.path, run.path)
    gpu.write_text(change(gpu.read_text()))
    return run, *kernelopt("optimize", "--resume", run.path, "--root", project)


@pytest.mark.slow
def test_a_patch_that_gains_nothing_today_is_taken_back(project, tmp_path):
    no_gain = "REPLACEMENT_MS = COMPILERS_MS"
    run, code, result = resume_finished(project, tmp_path, lambda text: text + no_gain)
    [target] = result["targets"]
    assert (code, target["outcome"], target["stop_cause"]) == (0, "kept", "no-gain")
    assert list(run.path.glob("patch*")) == []


@pytest.mark.slow
def test_a_machine_without_a_gpu_leaves_an_older_result_as_it_is(project, tmp_path, capfd):
    run, code, _ = resume_finished(project, tmp_path, lambda text: "")
    assert (code, "only a GPU can gate it again" in capfd.readouterr().err) == (3, True)
    assert (run.read_result(), run.read_patch()) == (FINISHED.read_result(), FINISHED.read_patch())


def test_without_its_project_an_older_result_is_shown_with_the_way_to_gate_it(tmp_path, capfd):
    run = shutil.copytree(FINISHED.path, tmp_path / "run")
    code, result = kernelopt("optimize", "--resume", run, "--root", tmp_path / "gone")
    assert (code, "To gate it again" in capfd.readouterr().err) == (0, True)
    assert is_within(json.loads((run / "result.json").read_text()), result)


def test_a_manifest_opens_whole():
    entries = folders.entries_in(Checkout(FINISHED.path / "patch"), FOLDER)
    file = FINISHED.path / "patch" / FOLDER / "manifest.json"
    assert opens_whole(file, {"version": 1, "replacements": entries})


@pytest.mark.slow
def test_a_replacement_folder_still_applies_and_is_left_as_it_is(project):
    shutil.copytree(FINISHED.path / "patch", project, dirs_exist_ok=True)
    manifest = project / FOLDER / "manifest.json"
    # The CPU and CUDA builds of one torch generate the same kernels here.
    manifest.write_text(manifest.read_text().replace("2.13.0+cpu", torch.__version__))
    code, result = kernelopt("optimize", f"{project}/net.py:build")
    assert (code, result["patch_sha256"], result["retired"]) == (0, None, [])
    assert result["targets"][0]["reason"].endswith("to beat the replacements that it has")


def test_a_tuning_memory_opens_whole_under_the_same_keys(tmp_path):
    folder = shutil.copytree(RELEASED / "tuning-memory", tmp_path / "memory")
    [entry] = folders.entries_in(Checkout(FINISHED.path / "patch"), FOLDER)
    recalled = TuningCache(folder).get(CacheKey("model", entry.family, entry.gpu))
    assert opens_whole(next(folder.glob("*.json")), recalled)
    plan = codec.decode(LaunchPlan, recalled.winners[0].payload)
    assert Candidate(plan, Recipe(""), "").id == trials(FINISHED.journal, "gates")[0]["candidate"]


def test_a_new_field_changes_a_key_only_where_it_is_set():
    fields = [("added", int, dataclasses.field(default=0))]
    later = dataclasses.make_dataclass("Target", fields, bases=(Target,), frozen=True)
    key = codec.digest(Target("net", "net.py"))
    assert codec.digest(later("net", "net.py")) == key
    assert codec.digest(later("net", "net.py", added=1)) != key


@pytest.mark.slow
@pytest.mark.parametrize("kind, outcome", [("model", "improved"), ("kernel", "unmeasured")])
def test_a_run_that_waited_for_its_agents_keeps_the_rules_winner(project, tmp_path, kind, outcome):
    run = RunDirectory(shutil.copytree(RELEASED / f"paused-{kind}-run", tmp_path / "run"))
    run.journal.write_text(run.journal.read_text().replace("2.13.0+cpu", torch.__version__))
    screened, [gated] = trials(run.journal, "screen"), trials(run.journal, "gates")
    [request] = run.path.glob("exchange/*.request.json")
    request.with_name(request.name.replace("request", "reply")).write_text('{"error": "not today"}')
    code, result = kernelopt("optimize", "--resume", run.path, "--root", project)
    assert (code, result["targets"][0]["outcome"]) == (0, outcome)
    assert trials(run.journal, "screen") == screened
    assert [each["description"] for each in trials(run.journal, "gates")] == [
        gated["description"]
    ] * 2


def test_the_released_prompts_are_unchanged_so_a_paused_run_finds_its_replies():
    """What only some tasks need goes into their contract, or onto a page of its own."""
    names = "analyst common executor kind-helion kind-model kind-triton planner profiler summarizer"
    text = b"".join((prompt.FOLDER / f"{name}.md").read_bytes() for name in names.split())
    assert hashlib.sha256(text).hexdigest().startswith("9a7feab3a5ba80d0")
