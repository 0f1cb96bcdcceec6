"""An edit applies only for as long as all that was verified stays the same."""

import ast
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from kernelopt.bot.discovery import changes
from kernelopt.engine import config
from kernelopt.engine.backends.handwritten import resume
from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.backends.handwritten.edits import fingerprints, guards, removal, staleness
from kernelopt.engine.backends.handwritten.edits.fingerprints import is_outdated_by
from kernelopt.engine.backends.summary import stopped
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.recording import Case, Edit
from kernelopt.engine.core.types import Host, Target
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Finished, Journal
from tests.support.cli import kernelopt
from tests.support.kernels import Recorded, examine
from tests.support.local_repo import CONFIG, LocalRepo

pytestmark = pytest.mark.xdist_group("guards")

ZOO = Path(__file__).resolve().with_name("guarded_zoo")
SOURCE = (ZOO / "ops.py").read_text()
COMMAND = "python bench.py"
ALL = {"apply", "autotuned", "thirds"}

# A file, a change to it, and the launching functions that must lose their edits.
CHANGES = {
    "as verified": ("ops.py", "", "", set()),
    "a comment": ("ops.py", "    x = tl.load", "    # é\n    x = tl.load", set()),
    "a docstring": ("ops.py", "Multiplies.", "Scales.", set()),
    "moved down": ("ops.py", "UNRELATED = 1", "\n\n\nUNRELATED = 2\nx = n = 3", set()),
    "the kernel": ("ops.py", "+ bias,", "- bias,", {"apply"}),
    "a helper": ("ops.py", "x * SCALE", "x / SCALE", {"apply"}),
    "a constant": ("ops.py", "constexpr(2.0)", "constexpr(3.0)", {"apply"}),
    "an imported helper": ("shared.py", "x + OFFSET", "x - OFFSET", {"apply"}),
    "a module's helper": ("shared.py", "return -x", "return x", {"apply"}),
    "an imported helper's constant": ("shared.py", "constexpr(1.0)", "constexpr(1.5)", {"apply"}),
    "a helper's class": ("shared.py", "    left:", "    first: int\n    left:", {"apply"}),
    "another helper": ("ops.py", "configs, shift", "configs, negate as shift", {"apply"}),
    "a literal argument": ("ops.py", "n, 3,", "n, 4,", {"apply"}),
    "the author's block": ("ops.py", "else 64", "else 32", {"apply"}),
    "the order of arguments": ("ops.py", "(x, out, n,", "(out, x, n,", {"apply"}),
    "a grid function": ("ops.py", "blocks(128,", "blocks(64,", {"autotuned"}),
    "a grid function's helper": ("shared.py", "triton.cdiv(n, size)", "n // size", {"autotuned"}),
    "a grid function's constant": ("ops.py", "PROGRAMS = 1024", "PROGRAMS = 1", {"autotuned"}),
    "a heuristic": ("ops.py", "% 2 == 0", "% 4 == 0", {"autotuned"}),
    "the autotuner's key": ("ops.py", 'configs(), ["n"]', "configs(), []", {"autotuned"}),
    "the autotuner's configs": ("shared.py", ": 64", ": 32", {"autotuned"}),
    "the original of a sibling": ("ops.py", "/ 3)", "/ 4)", {"thirds"}),
    "a sibling": ("ops.py", "* (1 / 3))", "* 3)", {"thirds"}),
    "a deleted sibling": ("ops.py", "def third_kernel_", "def unused_", {"thirds"}),
}


class Zoo(Recorded):
    def __init__(self, workspace, commands):
        commands.expand([config.command_target(COMMAND)])
        super().__init__(workspace, commands)
        self.calls = commands.calls
        self.text = SOURCE
        for kernel, edit in {
            "kernel": Edit("test", "", {"BLOCK": 128}, (1,)),
            "tuned_kernel": Edit("test", "", {"num_warps": 1}),
            "third_kernel": self.new_body("third_kernel", "/ 3", "* (1 / 3)"),
        }.items():
            self.text = self.edited(self.text, kernel, edit)

    def cases(self, kernel):
        return [Case(c, it) for c in self.calls for it in c.launches if it.kernel == kernel]

    def new_body(self, kernel, old, new):
        body = self.site(self.cases(kernel)[0], SOURCE).body
        return Edit("test", "", body=body.replace(old, new))

    def edited(self, source, kernel, edit, case=0, **environment):
        site = self.site(self.cases(kernel)[case], source)
        environment = replace(self.commands.environment, **environment)
        return site.stamp(site.render(source, {site.case: edit}, environment), Checkout(ZOO))


@pytest.fixture(scope="module")
def zoo(no_gpu):
    clock = Clock(900, lambda _: None)
    with open_workspace(ZOO, Host(), clock) as workspace, Commands(workspace) as commands:
        yield Zoo(workspace, commands)


def lay_out(folder, text, file="ops.py", old="", new=""):
    shutil.copytree(ZOO, folder)
    (folder / "ops.py").write_text(text)
    before = (folder / file).read_text()
    assert old in before
    (folder / file).write_text(before.replace(old, new, 1))
    return folder


@pytest.fixture(scope="module")
def versions(zoo, tmp_path_factory):
    root = tmp_path_factory.mktemp("versions").resolve()
    for name, (*change, _) in CHANGES.items():
        lay_out(root / name, zoo.text, *change)
    lay_out(root / "formatted", ast.unparse(ast.parse(zoo.text)))
    elsewhere = zoo.edited(zoo.text, "kernel", Edit("test", "", {"num_warps": 8}), gpu="NVIDIA L4")
    lay_out(root / "tuned for another GPU too", elsewhere)
    return root


def probe(versions, interprets):
    script = Path(__file__).with_name("guard_probe.py")
    env = {**os.environ, "TRITON_INTERPRET": interprets}
    return json.loads(subprocess.check_output([sys.executable, script, versions], env=env))


@pytest.fixture(scope="module", params=["1", "0"], ids=["interpreted", "compiled"])
def probed(versions, request):
    return probe(versions, request.param)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_stops_the_edits_that_rest_on_it_and_no_others(probed, name):
    assert ALL - {*probed[name]} == CHANGES[name][-1]


@pytest.mark.parametrize("name", CHANGES)
def test_any_machine_can_tell_the_same_from_the_text(versions, name):
    findings = staleness.judge_by_text(Checkout(versions / name), "ops.py")
    assert {f.guard.function for f in findings if f.status == "stale"} == CHANGES[name][-1]


def test_a_formatter_or_a_later_edit_stops_nothing(versions, probed):
    for name in ("formatted", "tuned for another GPU too"):
        assert {*probed[name]} == ALL
        findings = staleness.judge_by_text(Checkout(versions / name), "ops.py")
        assert "stale" not in {finding.status for finding in findings}


def test_another_version_of_triton_stops_every_edit(probed):
    assert probed["another Triton"] == []


def test_torch_compile_traces_a_guard_and_takes_no_edit(probed):
    assert probed["under torch.compile"] == [True, False]


def test_other_strides_or_shared_memory_take_no_edit(probed):
    assert probed["calls"] == ["apart in one buffer"]


def test_a_call_in_place_is_a_case_of_its_own(zoo):
    apart, in_place = zoo.cases("kernel")
    assert apart.id != in_place.id
    text = zoo.edited(zoo.text, "kernel", Edit("test", "", {"num_warps": 1}), case=1)
    first, second = (guard for guard in guards.find("ops.py", text) if guard.function == "apply")
    assert [(g.is_for(apart), g.is_for(in_place)) for g in (first, second)] == [
        (True, False),
        (False, True),
    ]


def test_errors_are_measured_against_the_unedited_kernels(zoo):
    """An earlier edit of the same function is far off here, as many small ones could add up to."""
    source = zoo.edited(SOURCE, "third_kernel", zoo.new_body("third_kernel", "/ 3", "* 0.333"))
    case, exact = zoo.cases("copy_kernel")[0], Edit("test", "", {"num_warps": 1})
    assert examine(zoo.site(case, SOURCE), exact).verdict.passed
    assert not examine(zoo.site(case, source), exact).verdict.passed


def test_a_change_to_a_jit_function_that_is_passed_in_makes_an_edit_stale(zoo, tmp_path):
    text = zoo.edited(SOURCE, "map_kernel", Edit("test", "", {"num_warps": 1}))
    for new, is_stale in (("(x) * x", False), ("x + x", True)):
        root = lay_out(tmp_path.resolve() / str(is_stale), text, "activations.py", "x * x", new)
        [finding] = staleness.judge_by_text(Checkout(root), "ops.py")
        assert finding.is_removable == is_stale
        assert is_outdated_by(Checkout(root).read, finding.guard, ["activations.py"]) == is_stale
        assert not is_outdated_by(Checkout(root).read, finding.guard, ["bench.py"])


@pytest.mark.parametrize(
    "file, old, is_kept",
    [("shared.py", "", True), ("shared.py", "-x", False), ("activations.py", "x * x", False)],
)
def test_a_resumed_run_keeps_nothing_once_a_helper_changes(zoo, tmp_path, file, old, is_kept):
    journal, result = (
        Journal(tmp_path / "journal"),
        stopped(Target("ops.py", "ops.py"), "improved", None, ""),
    )
    journal.begin("sources")  # as the first release began it
    journal.append(Finished(result, None, {}))
    resume.begin(journal, "sources", Checkout(ZOO), zoo.calls)
    root = lay_out(tmp_path.resolve() / "repo", SOURCE, file, old, old and "x + 1")

    resume.begin(Journal(journal.path), "sources", Checkout(root), zoo.calls)

    assert bool(Journal(journal.path).finished) == is_kept


def test_a_verdict_holds_only_for_the_fingerprint_that_it_was_reached_with(zoo, monkeypatch):
    def verdict():
        return examine(zoo.site(zoo.cases("map_kernel")[0], SOURCE), edit)

    edit = Edit("test", "", {"num_warps": 2})
    first = verdict()
    assert verdict() is first
    monkeypatch.setattr(fingerprints, "text_hash", lambda *_: 0)
    assert verdict() is not first


@pytest.mark.slow
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_taking_all_edits_out_gives_the_file_back(zoo, newline):
    text = zoo.text.replace("\n", newline)
    assert removal.remove(text, range(3)) == SOURCE.replace("\n", newline)
    assert removal.only_removes(text, removal.remove(text, [1]))
    assert not removal.only_removes(text, removal.remove(text, [1]).replace("/ 3", "/ 4"))


def test_a_guard_that_a_person_built_on_only_stops_saying_yes(zoo):
    text = zoo.text.replace("else 64)\n", "else 64)\n    print(tuned)\n")
    assert "    tuned = False\n" in removal.remove(text, [0])


@pytest.mark.slow
def test_check_keeps_what_another_gpu_may_still_use(zoo, tmp_path):
    """Each edit is for an older Triton. Only one was made on this kind of machine."""
    edit, text = Edit("test", "", {"num_warps": 1}), SOURCE
    for gpu in ("NVIDIA L4", None):
        text = zoo.edited(text, "kernel", edit, gpu=gpu, triton="3.0.0")
    text = zoo.edited(text, "tuned_kernel", edit)
    repo = lay_out(tmp_path / "repo", text)

    code, found = kernelopt("check", "--repo", repo, "--refresh", "--out", tmp_path / "run")

    assert code == 1
    assert [(t["status"], t["gpus"], bool(t["stale"])) for t in found["targets"]] == [
        ("stale", ["NVIDIA L4"], False),
        ("stale", ["a CPU"], True),
        ("current", ["a CPU"], False),
    ]
    assert "Triton 3.0.0" in found["targets"][0]["reason"]
    after = (tmp_path / "run" / "patch" / "ops.py").read_text()
    # As if the edit that went had never been made: the other's fingerprint is whole.
    alone = zoo.edited(SOURCE, "kernel", edit, gpu="NVIDIA L4", triton="3.0.0")
    assert after == zoo.edited(alone, "tuned_kernel", edit)


def repository(zoo, path, change):
    files = {file.name: file.read_text() for file in ZOO.glob("*.py")} | {"ops.py": zoo.text}
    file, old, new, _ = CHANGES[change]
    repo = LocalRepo(path)
    configured = files | {CONFIG: f"targets:\n  - command: {COMMAND}\n"}
    repo.change(configured, {file: files[file].replace(old, new, 1)})
    return repo


def test_a_changed_sibling_names_its_original(zoo, tmp_path):
    repo = repository(zoo, tmp_path / "repo", "a sibling")
    _, listed = kernelopt("pr", "--repo", repo.path, "--base", "main", "--list")
    assert [target["name"] for target in listed["targets"]] == ["ops.py:third_kernel"]


@pytest.mark.parametrize("asked, count", [("triton==9.0\nnumpy\n", 3), ("triton==3.6\nrich\n", 0)])
def test_asking_for_another_triton_names_every_edited_kernel(zoo, tmp_path, asked, count):
    repo = LocalRepo(tmp_path / "repo")
    before = {"ops.py": zoo.text, "requirements.txt": "triton==3.6\nnumpy\n"}
    commits = repo.change(before, {"requirements.txt": asked})
    assert len(changes.find_targets(repo.repository, *commits, config.Config())) == count


@pytest.mark.slow
def test_a_pull_request_retires_the_stale_edit_and_searches_again(zoo, tmp_path):
    repo = repository(zoo, tmp_path / "repo", "an imported helper")

    code, result = kernelopt("pr", "--repo", repo.path, "--base", "main", "--no-compare")

    [target], [retired] = result["targets"], result["retired"]
    assert (code, target["name"], retired["target"]) == (0, "ops.py:kernel", "ops.py:kernel")
    assert "stale" in retired["reason"] and target["trials"]
    assert [gate["status"] for gate in target["gates"]] == ["passed"] * 3 + ["not-run"]
    repo.git("switch", result["branch"])
    code, found = kernelopt("check", "--repo", repo.path)
    assert (code, [each["status"] for each in found["targets"]]) == (0, ["current"] * 2)
