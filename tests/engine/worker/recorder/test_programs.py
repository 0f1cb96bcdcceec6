"""Each of these scripts is recorded as it is, stopped at its model's call, and searched there."""

import contextlib
import shutil
import time
from pathlib import Path

import pytest

from kernelopt.engine import check, config, optimize
from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.edit_protocol import Record, Rehearse
from kernelopt.engine.core.protocol import CaptureModel, ExamineModel, LoadPatched
from kernelopt.engine.core.types import Host, Job, Settings, Target
from kernelopt.engine.gates import model
from kernelopt.engine.processes.client import Worker, WorkerFailed
from kernelopt.engine.processes.supervisor import tree
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.store.rundir import RunDirectory
from tests.support.pretend_machine import make_python

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("programs")]

PROGRAMS = Path(__file__).resolve().with_name("programs")
PRETEND_GPU = PROGRAMS.parents[3] / "support" / "pretend_gpu.py"


@pytest.fixture(scope="module")
def workspace(no_gpu):
    with open_workspace(PROGRAMS, Host(), Clock(3600, lambda _: None)) as opened:
        yield opened


@pytest.fixture(scope="module")
def commands(workspace):
    with Commands(workspace) as opened:
        yield opened


@pytest.fixture
def worker(workspace):
    with contextlib.closing(Worker(workspace)) as started:
        yield started


def capture(worker, target):
    """Return the capture, which has proven that its guards are the command's own."""
    return worker.ask(CaptureModel(str(PROGRAMS), target))


def list_operations(captured):
    return {word for region in captured.regions for word in "_".join(region.kernels).split("_")}


def list_types(captured):
    return {buffer.dtype for region in captured.regions for buffer in region.buffers}


def examine(worker, target):
    """Run gate 3 on two compiled copies of the model."""
    worker.ask(LoadPatched(str(PROGRAMS), target, str(PROGRAMS / "no_folder")))
    return worker.ask(ExamineModel(0, "model"))


def test_settings_arguments_patches_hooks_and_routing_are_the_scripts_own(commands, worker):
    [target] = commands.recording("python research.py --slope 0.25").models
    assert (target.path, target.train, target.autocast) == ("research.py", False, "bfloat16")
    captured = capture(worker, target)
    assert {"sin", "cos", "abs", "silu"} <= list_operations(captured)
    assert "tanh" not in list_operations(captured) and "bfloat16" in list_types(captured)
    assert any("0.25" in region.baseline.source for region in captured.regions)


def test_accelerates_mixed_precision_is_searched_in_bf16(commands, worker):
    [target] = commands.recording("python mixed_precision.py").models
    assert (target.path, target.train) == ("net.py", True)
    assert "bfloat16" in list_types(capture(worker, target))


def test_generate_with_a_static_cache_has_a_prefill_and_a_decode_case(commands, worker):
    [target] = commands.recording("python generate.py").models
    captured = capture(worker, target)
    assert "int64[1, 4]" in captured.inputs and "int64[1, 1]" in captured.inputs
    assert "silu" in list_operations(captured)


def test_under_torchrun_ddp_and_the_optimizers_step_are_both_searched(commands, worker):
    launcher = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 1"
    net, step = commands.recording(f"{launcher} distributed.py").models
    assert "sum" in list_operations(capture(worker, net))
    worker.close()
    assert "add" in list_operations(capture(worker, step))
    examination = examine(worker, step)
    # Two weights, each with two moments and a count of steps.
    assert {len(case.comparisons) for case in examination.cases} == {8}
    assert model.judge(examination).passed


def test_a_script_that_compiles_something_else_in_its_next_run_is_refused(commands, worker):
    [target] = commands.recording("python fickle.py").models
    with pytest.raises(WorkerFailed, match=r"fused_sin.*fused_tanh") as raised:
        capture(worker, target)
    assert raised.value.kind == "input"


def test_an_endless_eager_script_is_stopped_and_its_model_is_searched_compiled(
    commands, worker, tmp_path
):
    recording = commands.recording(f"python endless.py {tmp_path / 'started'}")
    assert time.time() < (tmp_path / "started").stat().st_mtime + 30
    [target] = recording.models
    assert recording.was_stopped and (target.symbol[:3], target.train) == ("Net", True)
    assert "`network.compile()`" in target.compile_hint
    assert "sum" in list_operations(capture(worker, target))


def list_sleepers():
    for process in tree.processes():
        with contextlib.suppress(OSError):
            if Path(f"/proc/{process.pid}/cmdline").read_bytes() == b"sleep\x00987\x00":
                yield process


def test_a_command_that_hangs_is_stopped_with_all_that_it_started(commands):
    line, started = "echo waiting; setsid sleep 987 & sleep 987", time.monotonic()
    commands.recording("true")
    recording = commands.pool.runner.ask(Record(str(PROGRAMS), line, 1.0))
    assert recording.failure.endswith("waiting") and time.monotonic() < started + 60
    assert not any(list_sleepers())


def test_what_a_crashed_command_leaves_running_ends_with_its_worker(commands):
    with pytest.raises(WorkerFailed, match="exit status -11"):
        commands.recording("setsid sleep 987 & kill -SEGV $$")
    commands.stop_workers()
    assert not any(list_sleepers())


def test_a_command_that_runs_no_model_fails_unless_it_may_idle(commands):
    target = config.command_target("echo done")
    [skipped] = commands.expand([target], may_idle=True)
    assert skipped.skip_reason and not commands.all_failed(target)
    assert commands.expand([target]) == (target,) and commands.all_failed(target)


def test_a_failed_command_is_blamed_only_for_the_files_that_it_imported(commands):
    line = "python -c 'import net; raise SystemExit(3)'"
    with pytest.raises(WorkerFailed, match="exit status 3"):
        commands.recording(line)
    with pytest.raises(WorkerFailed):
        commands.recording("exit 1")
    commands.recording("true")

    def is_to_blame(path, *lines):
        kernel = Target("kernel", path, "triton", commands=lines, symbol="kernel")
        return commands.is_to_blame(lines[0], kernel)

    assert commands.is_to_blame(line, config.command_target(line))
    assert is_to_blame("net.py", line, "true") and not is_to_blame("kernels.py", line)
    assert is_to_blame("net.py", "exit 1") and not is_to_blame("net.py", "exit 1", "true")


def test_a_patch_launches_in_the_command_itself_and_a_whole_step_is_timed(no_gpu, tmp_path):
    root = tmp_path / "project"
    root.mkdir()
    shutil.copy(PROGRAMS / "accumulate.py", root)
    shutil.copy(PRETEND_GPU, root)
    job = Job(str(root), (config.command_target("python accumulate.py"),), Settings(1200))
    directory = RunDirectory(tmp_path / "run")
    [result] = optimize.run(job, directory, lambda _: None).targets
    assert result.outcome == "improved", result.reason
    assert "accumulate.py" in directory.read_patch()
    # Two calls of two kernels, which take 8 ms each or 4 ms once replaced, and 16 ms besides.
    assert (result.step.baseline_ms, result.step.optimized_ms) == pytest.approx((48, 32), abs=0.1)


def test_a_rewrite_is_proven_in_the_command_and_checked_again_later(no_gpu, tmp_path):
    root, run = tmp_path / "project", tmp_path / "run"
    root.mkdir()
    shutil.copy(PROGRAMS / "attend.py", root)
    shutil.copy(PRETEND_GPU, root)
    host = Host(str(make_python(tmp_path / "machine")))
    settings = Settings(1200, library_calls="compete")
    job = Job(str(root), (config.command_target("python attend.py"),), settings, host)
    [result] = optimize.run(job, RunDirectory(run), lambda _: None).targets
    assert result.outcome == "improved", result.reason
    assert [rewrite.rule for rewrite in result.rewrites] == ["causal-attention"]
    assert (result.step.baseline_ms, result.step.optimized_ms) == pytest.approx((24, 16), abs=0.1)
    shutil.copytree(run / "patch", root, dirs_exist_ok=True)
    [checked] = check.run(root, config.Config(), host, lambda _: None).targets
    assert checked.status == "current", checked.reason


def test_a_command_that_moves_on_from_its_model_is_not_waited_for(no_gpu, tmp_path):
    shutil.copy(PRETEND_GPU, tmp_path)
    script = "import time, pretend_gpu, torch\ntorch.compile(torch.nn.Identity())(torch.ones(1))\n"
    (tmp_path / "serve.py").write_text(script)
    clock = Clock(300, lambda _: None)
    with open_workspace(tmp_path, Host(), clock) as workspace, Commands(workspace) as commands:
        [target] = commands.recording("python serve.py").models
        (tmp_path / "serve.py").write_text(f"{script}time.sleep(987)")
        assert commands.pool.runner.ask(Rehearse(str(tmp_path), target)).step_ms is None
