"""What a model's two stages leave to each other, with each stage's outcome scripted."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest

from kernelopt.engine.backends.graph.backend import GraphBackend
from kernelopt.engine.backends.inductor.backend import InductorBackend
from kernelopt.engine.backends.summary import stopped
from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.matches import Form, Match
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.types import CaseTiming, Rejection, Settings
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.model_pipeline import ModelPipeline, Rewritten
from kernelopt.engine.pipeline import Attempt, Pipeline
from kernelopt.engine.search.scheduler import Coverage, Scheduler
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal
from tests.support.folders import H200, NET

PAUSED, KEPT = stopped(NET, "paused", "agents", ""), stopped(NET, "kept", "no-gain", "")
UNDECIDED = stopped(NET, "kept", "gate", "", exit_code=3)
MATCH = Match("rule", "", (), (Form("rule", "form", ""),), ("net.py:1",), ("0:node",), 1)


def make_profiled(folder, match=MATCH, budget_s=600):
    workspace = SimpleNamespace(clock=Clock(budget_s, lambda _: None))
    shared = Settings(library_calls="compete"), Journal(folder / "journal.jsonl"), NET
    pruner = SimpleNamespace(is_refreshing=lambda _: False)
    model = InductorBackend(workspace, *shared, Checkout(folder), pruner)
    model.pool, model._compile_s = None, 60
    model._profiled = Capture(H200, "x", "net.py", matches=(match,), compile_s=60, time_ms=5.0)
    return model


def run_stages(folder, monkeypatch, graph, kernels, match=MATCH, budget_s=600):
    """Return the stages that ran, the outcome, and whether it is final."""

    def run_stage(self, was_unconfirmed):
        ran.append("graph" if isinstance(self._backend, GraphBackend) else "kernels")
        return graph if ran[-1] == "graph" else kernels

    ran = []
    monkeypatch.setattr(Pipeline, "_run", run_stage)
    result = ModelPipeline(make_profiled(folder, match, budget_s)).run().result
    return ran, result.outcome, result.is_final


@pytest.mark.parametrize(
    "saving_ms, budget_s, stages",
    [(1, 300, ["kernels"]), (2, 300, ["graph", "kernels"]), (1, 3000, ["graph", "kernels"])],
)
def test_small_rewrites_yield_to_kernels_only_in_a_short_budget(
    tmp_path, monkeypatch, saving_ms, budget_s, stages
):
    monkeypatch.setattr("kernelopt.engine.model_pipeline.saving_at_roofline_ms", lambda _: 8.0)
    match = replace(MATCH, time_ms=5.0, best_form_ms=5.0 - saving_ms)
    assert run_stages(tmp_path, monkeypatch, KEPT, KEPT, match, budget_s)[0] == stages


def test_an_undecided_graph_stage_is_not_redone_until_the_agents_have_ended(tmp_path, monkeypatch):
    resume = partial(run_stages, tmp_path, monkeypatch)
    assert resume(PAUSED, None) == (["graph"], "paused", False)
    assert resume(UNDECIDED, PAUSED) == (["graph", "kernels"], "paused", False)
    assert resume(None, PAUSED) == (["kernels"], "paused", False)
    assert resume(None, KEPT) == (["kernels"], "kept", False)
    assert resume(KEPT, KEPT) == (["graph", "kernels"], "kept", True)


@pytest.mark.parametrize("outcome, is_final", [("improved", True), ("kept", False)])
def test_a_model_with_no_time_left_for_kernels_has_its_profile_and_has_not_failed(
    tmp_path, monkeypatch, outcome, is_final
):
    entry = SimpleNamespace(rule="rule", sources=(), description="", serves=lambda *_: True)
    graph = stopped(NET, outcome, None, "")
    first = Rewritten(graph, (entry,), confirm_s=500, needs_kernels=outcome == "kept")
    monkeypatch.setattr(ModelPipeline, "_rewrite", lambda *_: first)
    monkeypatch.setattr(GraphBackend, "add_entries", lambda self, *_: self.checkout)
    result = ModelPipeline(make_profiled(tmp_path)).run().result
    assert (result.outcome, result.is_final) == (outcome, is_final)
    assert (result.inputs, result.profile.compile_s) == ("x", 60)


def passed_at(speedup, winners):
    case = CaseTiming("", speedup, 1, speedup, speedup, speedup, 0)
    return Attempt(replace(KEPT, cases=(case,)), winners)


@pytest.mark.parametrize(
    "busy_ms, baseline_host_ms, host_ms, do_kernels_ship",
    [
        (5.2, 6.8, 7.7, True),
        (5.2, 3.4, 3.8, False),  # on the same host, the speedups decide
        (5.2, 6.8, 8.4, False),
        (6.9, 6.8, 7.6, False),
        (None, 6.8, 7.6, False),
    ],
)
def test_kernels_that_a_slower_host_timed_ship_if_they_spare_the_gpu_and_cost_the_host_nothing(
    tmp_path, monkeypatch, busy_ms, baseline_host_ms, host_ms, do_kernels_ship
):
    def timed(speedup, busy_ms, baseline_host_ms, host_ms):
        result = passed_at(speedup, ()).result
        host = {"baseline_host_ms": baseline_host_ms, "optimized_host_ms": host_ms}
        return replace(result, cases=(replace(result.cases[0], optimized_busy_ms=busy_ms, **host),))

    both = timed(1.6, busy_ms, baseline_host_ms, host_ms)
    entry = SimpleNamespace(rule="rule", sources=(), description="", serves=lambda *_: True)
    first = Rewritten(timed(1.7, 7.0, 3.4, 3.8), (entry,))
    monkeypatch.setattr(ModelPipeline, "_rewrite", lambda *_: first)
    monkeypatch.setattr(ModelPipeline, "passed", ["a kernel"])
    monkeypatch.setattr(GraphBackend, "add_entries", lambda self, *_: self.checkout)
    monkeypatch.setattr(InductorBackend, "build_on", lambda *_: None)
    monkeypatch.setattr(Pipeline, "_run", lambda *_: both)
    [case] = ModelPipeline(make_profiled(tmp_path)).run().result.cases
    assert case.speedup == (1.6 if do_kernels_ship else 1.7)


def make_pipeline(folder, rewrites_graph=True):
    """Return one stage of a run that has a GPU and an LLM."""
    journal = Journal(folder / "journal.jsonl")
    backend = mock.MagicMock(target=NET, journal=journal, coverage=Coverage())
    backend.rewrites_graph = rewrites_graph
    backend.settings, backend.workspace.clock = Settings(llm="any"), Clock(600, lambda _: None)
    backend.estimate_confirm_s.return_value = backend.count_sites_in_step.return_value = 1
    backend.evaluator.context.configure_mock(journal=journal, target=NET, environment=H200)
    return Pipeline(backend)


@pytest.mark.parametrize(
    ("by_rule", "by_agents", "shipped"),
    [
        (1.5, 1.6, "agents"),
        (1.5, 1.4, "rule"),  # it passes gate 4 on the rewrite's gain
        (1.5, 1.501, "rule"),
        (1.5, "refused", "rule"),
        (1.5, "late", "rule"),
        ("refused", 1.1, "agents"),
    ],
)
def test_a_stand_in_ships_only_if_the_call_is_faster_than_with_the_rules_kernel(
    tmp_path, monkeypatch, by_rule, by_agents, shipped
):
    rule, agents = (SimpleNamespace(site="match", author=it) for it in ("rule", "agents"))

    def confirm(self, winners):
        speedup = by_rule if winners == [rule] else by_agents
        if speedup == "late":
            raise OutOfTime
        if speedup == "refused":
            return Attempt(replace(KEPT, gates=(failed("performance", "speedup", ""),)))
        return passed_at(speedup, winners)

    monkeypatch.setattr(Pipeline, "_tune", lambda *_: [rule])
    monkeypatch.setattr(Pipeline, "_improve", lambda *_: [agents])
    monkeypatch.setattr(Pipeline, "_confirm", confirm)
    pipeline = make_pipeline(tmp_path)
    result = pipeline.run().result
    assert [winner.author for winner in pipeline.passed] == [shipped]
    assert result.cases[0].speedup == (by_rule if shipped == "rule" else by_agents)
    assert len(result.dropped) == (shipped == "rule")


@pytest.mark.parametrize("with_displaced, shipped", [(1.2, 1.2), (1.04, 1.1)])
def test_a_displaced_winner_returns_only_if_the_call_is_faster_with_it(
    tmp_path, monkeypatch, with_displaced, shipped
):
    other, rule, agents = (SimpleNamespace(site=it[0], author=it) for it in ("a", "b", "bb"))

    def confirm(self, winners):
        if agents not in winners:
            return passed_at(with_displaced, winners)
        return passed_at(1.1, [other]).with_dropped(Rejection("b", failed("model", "rms", "")))

    monkeypatch.setattr(Pipeline, "_tune", lambda *_: [other, rule])
    monkeypatch.setattr(Pipeline, "_improve", lambda *_: [other, agents])
    monkeypatch.setattr(Pipeline, "_confirm", confirm)
    result = make_pipeline(tmp_path, rewrites_graph=False).run().result
    assert (result.cases[0].speedup, len(result.dropped)) == (shipped, 1)


def test_a_resumed_run_goes_on_with_the_rules_if_the_agents_never_began(tmp_path, monkeypatch):
    monkeypatch.setattr(Scheduler, "run", search := mock.Mock(return_value=[]))
    monkeypatch.setattr(Pipeline, "_improve", mock.Mock(side_effect=OutOfTime))
    monkeypatch.setattr("kernelopt.engine.pipeline.Summary.out_of_time", lambda *_: UNDECIDED)
    for _ in range(2):
        make_pipeline(tmp_path).run()
    assert search.call_count == 2
