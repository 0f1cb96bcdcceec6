"""`kernelopt optimize` and `demo`, through the Triton interpreter."""

import contextlib
import json
import re
import resource
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

from kernelopt.cli import main
from kernelopt.engine import optimize
from kernelopt.engine.backends.summary import stopped
from kernelopt.engine.core.types import Job, Result, Settings, Target
from kernelopt.engine.model_pipeline import ModelPipeline
from kernelopt.engine.pipeline import Optimized
from kernelopt.engine.search.scheduler import Scheduler
from kernelopt.engine.store.rundir import RunDirectory
from tests.support.cli import kernelopt, start
from tests.support.folders import H200
from tests.support.servers import wait_for

pytestmark = pytest.mark.usefixtures("no_gpu")


def model_file(folder, forward, shape=(8, 40)):
    path = folder / "net.py"
    path.write_text(
        "import time, torch\n"
        "class Model(torch.nn.Module):\n"
        f"    def forward(self, x):\n        {forward}\n"
        f"def get_inputs(): return [torch.randn{shape}]\n"
        "def get_init_inputs(): return []\n"
    )
    return path


def trials(run):
    journal = run / "journal.jsonl"
    lines = journal.read_bytes().split(b"\n")[:-1] if journal.exists() else []
    records = [json.loads(line).get("trial") for line in lines]
    return [(t["region"], t["candidate"], t["stage"]) for t in records if t]


def processes_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            found += [process.name] if (process / "cwd").readlink() == folder else []
    return found


@pytest.mark.slow
def test_the_demo_gives_each_proposer_a_turn_and_ships_nothing(tmp_path, capfd):
    code, result = kernelopt("demo", "--out", tmp_path, "--verbose")
    [target] = result["targets"]
    assert (code, target["outcome"], target["replacements"]) == (0, "unmeasured", [])
    assert [gate["status"] for gate in target["gates"]] == ["passed"] * 3 + ["not-run"]
    assert target["library_calls"] and not (tmp_path / "patch").exists()
    journal = (tmp_path / "journal.jsonl").read_text()
    assert '"proposer": "configs"' in journal and '"proposer": "regenerate"' in journal
    assert '"proposer": "reschedule"' in journal
    kernel = target["regions"][0]["kernels"][0]
    assert re.search(rf"^DEBUG kernelopt\S+ rule \S+ .*{kernel}", capfd.readouterr().err, re.M)


@pytest.mark.slow
def test_one_schedule_rule_is_tried_alone_and_not_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELOPT_MEMORY", str(tmp_path / "cache"))
    net, out = model_file(tmp_path, "return x.exp().sum(1)", (8, 12)), tmp_path / "run"
    code, result = kernelopt("optimize", net, "--schedule", "row-reduction", "--out", out)
    [target] = result["targets"]
    assert code == 0
    assert [gate["status"] for gate in target["gates"]] == ["passed"] * 3 + ["not-run"]
    journal = (out / "journal.jsonl").read_text()
    assert set(re.findall(r'"proposer": "([\w-]+)"', journal)) == {"compiler", "reschedule"}
    assert result["reproduce"] == "kernelopt optimize --schedule row-reduction net.py"
    assert not list(tmp_path.glob("cache/**/*.json"))


@pytest.mark.parametrize(
    "forward, shape, ending, words",
    [
        (
            "return x @ x.T",
            (8, 40),
            (0, "kept", "no-sites"),
            "only library calls (extern_kernels.mm)",
        ),
        (
            "raise ValueError('no good')",
            (8, 40),
            (2, "failed", "input"),
            "net.py:4: ValueError: no good",
        ),
        (
            "return x.relu()",
            (4096, 393216),
            (0, "unmeasured", "no-gpu"),
            "the limit on a CPU is 1 GiB",
        ),
    ],
    ids=["one library call", "raises", "too large"],
)
def test_a_model_that_is_not_searched_says_why(tmp_path, forward, shape, ending, words):
    exit_code, result = kernelopt("optimize", model_file(tmp_path, forward, shape))
    [target] = result["targets"]
    assert (exit_code, target["outcome"], target["stop_cause"]) == ending
    assert words in target["reason"]
    assert [path.name for path in tmp_path.iterdir()] == ["net.py"]


@pytest.mark.slow
def test_training_with_several_cases_goes_through_gates_1_to_3(tmp_path):
    (tmp_path / ".github").mkdir()
    (tmp_path / ".github/kernelopt.yml").write_text(
        "targets:\n  - {model: 'net.py:build', train: true, compile: {dynamic: true}}\n"
    )
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "def build():\n"
        "    return torch.nn.PReLU(), [(torch.randn(n, 40),) for n in (30, 50)]\n"
    )
    code, result = kernelopt("optimize", f"{tmp_path}/net.py:build")
    [target] = result["targets"]
    assert code == 0 and "forward and backward" in target["inputs"]
    assert [gate["status"] for gate in target["gates"]] == ["passed"] * 3 + ["not-run"], target


@pytest.mark.parametrize(
    "words, cause",
    [
        (["missing.py"], "missing.py does not exist"),
        (["pkg.net:build"], "'pkg.net' does not exist: give the path of a .py file"),
        (["python", "bench.py"], "kernelopt optimize -- python bench.py"),
        (["--", __file__], f"give -- python {__file__}"),
        (["--resume", "."], "has no job.json"),
        ([__file__, "--budget", "soon"], "--budget"),
    ],
)
def test_bad_input_is_one_message(words, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["optimize", *words]) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message


@pytest.mark.slow
def test_a_model_that_hangs_ends_with_the_budget_and_leaves_no_process(tmp_path):
    file, started = model_file(tmp_path, "time.sleep(1000)"), time.monotonic()
    code, result = kernelopt("optimize", file, "--budget", "10s")
    assert 10 <= time.monotonic() - started < 15
    assert code == 3 and result["targets"][0]["stop_cause"] == "budget"
    wait_for(lambda: not processes_in(tmp_path), "the workers to end", 5)


@pytest.mark.slow
def test_a_run_survives_a_kill_and_a_full_disk_and_repeats_no_trial(tmp_path):
    file, run = model_file(tmp_path, "return x.sin().sum(0), x.cos()"), tmp_path / "run"
    with start("optimize", file, "--out", run) as process:
        wait_for(lambda: len(trials(run)) >= 2, "two trials")
        assert processes_in(tmp_path)
        process.kill()
    wait_for(lambda: not processes_in(tmp_path), "the workers to end", 5)

    with start("optimize", "--resume", run, stderr=subprocess.PIPE) as process:
        wait_for(lambda: b"searching" in process.stderr.readline(), "the search")
        room = (run / "journal.jsonl").stat().st_size + 100
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, room))
        assert b"File too large" in process.stderr.read()
    assert process.returncode == 3
    before = trials(run)

    code, result = kernelopt("optimize", "--resume", run)
    after = trials(run)
    assert (code, result["targets"][0]["gates"][2]["status"]) == (0, "passed")
    assert after[: len(before)] == before and len(before) < len(after) == len(set(after))
    assert kernelopt("optimize", "--resume", run) == (code, result)


@pytest.mark.slow
@pytest.mark.parametrize("was_out_of_time", [True, False])
def test_only_a_run_that_had_no_time_to_confirm_holds_more_back_when_resumed(
    tmp_path, monkeypatch, was_out_of_time
):
    model_file(tmp_path, "return x.sin()")
    run = RunDirectory(tmp_path / "run")
    cause = "budget" if was_out_of_time else "gate"
    earlier = stopped(Target("net.py", "net.py"), "kept", cause, "", 3)
    run.write_result(Result((replace(earlier, trials=5),)))
    left_s = []
    monkeypatch.setattr(Scheduler, "run", lambda _, seconds: left_s.append(seconds) or [])
    optimize.run(Job(str(tmp_path), (Target("net.py", "net.py"),), Settings(1000)), run, print)
    [search_s] = left_s
    assert search_s == pytest.approx(400, abs=30) if was_out_of_time else search_s > 500


def test_a_target_that_finished_on_another_machine_is_reported_as_measured_there(
    tmp_path, monkeypatch
):
    model_file(tmp_path, "return x.sin()")
    run, machines = RunDirectory(tmp_path / "run"), [replace(H200, gpu="Old GPU"), None, H200]

    def finish(pipeline, was_unconfirmed):
        if not (machine := machines.pop(0)):
            raise KeyboardInterrupt
        backend = pipeline._backend
        return Optimized(stopped(backend.target, "kept", "gate", ""), backend.checkout, machine)

    monkeypatch.setattr(ModelPipeline, "run", finish)
    job = Job(str(tmp_path), (Target("first", "net.py"), Target("second", "net.py")), Settings())
    with pytest.raises(KeyboardInterrupt):
        optimize.run(job, run, print)
    result = optimize.run(job, run, print)
    [note] = result.notes
    assert result.environment == H200 and note.startswith("first was measured on Old GPU")
