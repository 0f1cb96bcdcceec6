"""What the pipeline does around the gates, for a hand-written kernel as for a model."""

import contextlib
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelopt.engine import config, report
from kernelopt.engine.backends.handwritten import backend
from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.backends.handwritten.staged import StagedEdits
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.recording import Case, Edit
from kernelopt.engine.core.types import AgentSettings, CaseTiming, Host, Result, Settings, Verdict
from kernelopt.engine.gates.verdicts import failed, inconclusive
from kernelopt.engine.pipeline import Pipeline
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.search import confirm, warm_start
from kernelopt.engine.search.scheduler import Scheduler
from kernelopt.engine.search.site import Winner
from kernelopt.engine.search.tuner import Tuner
from tests.support.kernels import Recorded
from tests.support.stopwatch import Stopwatch, tune

pytestmark = pytest.mark.xdist_group("pipeline")

SOURCE = """\
import torch
import triton
import triton.language as tl


@triton.jit
def double_kernel(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, 2 * tl.load(x + i, mask=i < n), mask=i < n)


def double(x):
    out = torch.empty_like(x)
    double_kernel[(1,)](x, out, x.numel(), BLOCK=512)
    return out


if __name__ == "__main__":
    double(torch.randn(500))
    double(torch.randn(300))
"""
PASSED = Verdict("model", "passed", "")


@contextlib.contextmanager
def recorded(root):
    clock = Clock(900, lambda _: None)
    with open_workspace(root, Host(), clock) as workspace, Commands(workspace) as commands:
        zoo = Recorded(workspace, commands)
        [zoo.target] = commands.expand([config.command_target("python double.py")])
        zoo.large, zoo.small = (Case(call, call.launches[0]) for call in commands.calls)
        yield zoo


@pytest.fixture(scope="module")
def zoo(no_gpu, tmp_path_factory):
    root = tmp_path_factory.mktemp("pipeline").resolve()
    (root / "double.py").write_text(SOURCE)
    with recorded(root) as zoo:
        yield zoo


@pytest.fixture
def cached(zoo, tmp_path, monkeypatch):
    """Return a function that lists the sites whose winners are in the tuning cache."""
    monkeypatch.setenv("KERNELOPT_MEMORY", str(tmp_path))
    key = zoo.site(zoo.large).cache_key
    return lambda: {each.case for each in zoo.workspace.tuning_cache.get(key).winners}


def judge_with(monkeypatch, gate_3):
    """Gates 1 and 2 are real, and gate 3 is `gate_3(winners)`."""
    monkeypatch.setattr(StagedEdits, "judge_loaded", lambda staged: gate_3(staged._winners))


def test_bisection_drops_the_edit_that_fails_gate_3(zoo, monkeypatch, cached):
    def gate_3(winners):
        is_spoiled = any(winner.site.id == zoo.small.id for winner in winners)
        return failed("model", "rms", "") if is_spoiled else PASSED

    judge_with(monkeypatch, gate_3)
    result = zoo.optimize(zoo.target)
    assert [gate.status for gate in result.gates] == ["passed"] * 3 + ["not-run"]
    assert [(it.description, it.verdict.rule) for it in result.dropped] == [
        (zoo.site(zoo.small).name, "rms")
    ]
    assert (result.stop_cause, cached()) == ("no-gpu", {zoo.large.id})


@pytest.mark.parametrize(
    "verdict", [failed("model", "rms", ""), inconclusive("model", "noise", "")]
)
def test_what_gate_3_does_not_pass_stays_out_of_the_tuning_cache(zoo, monkeypatch, cached, verdict):
    judge_with(monkeypatch, lambda _: verdict)
    result = zoo.optimize(zoo.target)
    assert (result.gates[2], result.stop_cause, cached()) == (verdict, "gate", set())


@pytest.mark.parametrize("added_bytes, rule", [(5000, None), (7000, "scratch")])
def test_an_edit_is_held_to_the_memory_rule(zoo, monkeypatch, cached, added_bytes, rule):
    """The larger call has 2,000 bytes of input and allocates 4,000. That may double."""

    def judge_speed(*_):
        peaks = {"baseline_peak_bytes": 4000, "optimized_peak_bytes": 4000 + added_bytes}
        return Verdict("performance", "passed", ""), (
            CaseTiming("", 2, 1, 2, 2, 2, 0, **peaks),
        ) * 2

    judge_with(monkeypatch, lambda _: PASSED)
    monkeypatch.setattr(StagedEdits, "has_gpu", True)
    monkeypatch.setattr(confirm, "judge_speed", judge_speed)
    result = zoo.optimize(zoo.target)
    assert (result.gates[3].rule, len(result.replacements)) == (rule, 0 if rule else 2)
    assert bool(cached()) == (rule is None)


@pytest.mark.parametrize("status, has_fallback", [("failed", True), ("inconclusive", False)])
def test_a_refusal_of_the_agents_work_leaves_the_rules_their_turn(
    zoo, monkeypatch, status, has_fallback
):
    def improve(self, winners, deadline_s):
        return [replace(it, candidate=Edit("agents", "", {"num_warps": 16})) for it in winners[:1]]

    def gate_3(winners):
        return Verdict("model", status, "") if winners[0].candidate.proposer == "agents" else PASSED

    judge_with(monkeypatch, gate_3)
    monkeypatch.setattr(Pipeline, "_improve", improve)
    result = zoo.optimize(zoo.target)
    assert result.gates[2].passed == has_fallback
    assert [each.verdict.name for each in result.rejected] == ["model"] * has_fallback


@pytest.mark.slow
def test_a_winner_of_the_rules_returns_when_bisection_drops_the_agents(zoo, monkeypatch):
    def improve(self, winners, deadline_s):
        theirs = replace(winners[0], candidate=Edit("agents", "", {"num_warps": 16}))
        return [theirs, *winners[1:]]

    def gate_3(winners):
        judged.append([winner.candidate.proposer == "agents" for winner in winners])
        return failed("model", "rms", "") if any(judged[-1]) else PASSED

    judged = []
    judge_with(monkeypatch, gate_3)
    monkeypatch.setattr(Pipeline, "_improve", improve)
    result = zoo.optimize(zoo.target)
    assert (result.gates[2], len(result.dropped), judged[-1]) == (PASSED, 1, [False, False])


def test_a_paused_run_does_not_ask_the_rules_again(zoo, monkeypatch):
    settings = Settings(llm="any", agents=AgentSettings(exchange=True))
    assert zoo.optimize(zoo.target, settings).stop_cause == "agents"
    for request in zoo.workspace.private.glob("exchange/*.request.json"):
        request.with_name(request.name.replace("request", "reply")).write_text('{"error": "no"}')
    monkeypatch.setattr(backend.HandwrittenBackend, "proposers", None)
    judge_with(monkeypatch, lambda winners: PASSED if len(winners) == 2 else None)
    assert zoo.optimize(zoo.target, settings).gates[2] == PASSED


def test_a_finalist_gets_gate_2_even_if_the_search_has_used_its_time(zoo, monkeypatch):
    def out_of_time(self):
        raise OutOfTime

    judge_with(monkeypatch, lambda _: PASSED)
    monkeypatch.setattr(Scheduler, "_step", out_of_time)
    assert zoo.optimize(zoo.target).gates[2] == PASSED
    monkeypatch.setattr(Tuner, "find_winner", out_of_time)
    result = zoo.optimize(zoo.target)
    assert (result.stop_cause, result.is_final) == ("budget", False)


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_cached_winner_ends_the_search_only_if_it_still_wins(zoo, cached, is_refused):
    site, edit = zoo.site(zoo.large), Edit("settings", "", {"num_warps": 2})
    warm_start.save(zoo.workspace.tuning_cache, [Winner(site, edit, None, 2.0, 1.0)])
    site.time_ms, site.region, other = 2.0, None, Edit("settings", "", {"num_warps": 8})
    gpu = SimpleNamespace(environment=replace(site.context.environment, gpu="made up"))
    stopwatch = Stopwatch(site.context, gpu, lambda _: 1.0, lambda *_: is_refused)
    tuner = Tuner(site, stopwatch, 60)
    tune(tuner, [warm_start.same_site, lambda _: iter([[other]])])
    assert (other.id in tuner.trials) == is_refused


FASTER_WITH_8_WARPS = """
import sys

import pretend_gpu
import torch
from triton.runtime.interpreter import GridExecutor


def launch(self, *args, stock=GridExecutor.__call__, **kwargs):
    pretend_gpu.COMPILERS_MS = 4.0 if kwargs.get("num_warps") == 8 else 8.0
    return stock(self, *args, **kwargs)


GridExecutor.__call__ = launch
# Only an edit's guard is told of the GPU, since torch itself would try to use it.
torch.cuda.is_initialized = lambda: sys._getframe(1).f_code.co_name.startswith("_kernelopt")
torch.cuda.get_device_name = lambda: "a pretend GPU"
"""


@pytest.mark.slow
def test_a_faster_edit_passes_all_four_gates_on_a_pretend_gpu(no_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(backend, "TOY_BYTES", 0)
    shutil.copy(Path(__file__).parents[1] / "support" / "pretend_gpu.py", tmp_path)
    (tmp_path / "timed.py").touch()  # the command is recorded on the CPU
    (tmp_path / "double.py").write_text(f"import timed\n{SOURCE}")
    with recorded(tmp_path.resolve()) as zoo:
        (tmp_path / "timed.py").write_text(FASTER_WITH_8_WARPS)
        zoo.site(zoo.large).find_obstacle()  # the runner has its GPU once it imports the kernel
        del zoo.commands.environment
        result = zoo.optimize(zoo.target)
    assert result.outcome == "improved", result.reason
    [edit] = result.replacements
    assert edit.rows[0] <= 300 and edit.rows[1] >= 500  # both recorded counts
    assert edit.recipe.parameters["num_warps"] == 8
    assert [case.speedup for case in result.cases] == pytest.approx([2], rel=0.01)
    assert [case.optimized_peak_bytes for case in result.cases] == [8]
    assert "torch.compile" not in report.render(Result((result,)))
