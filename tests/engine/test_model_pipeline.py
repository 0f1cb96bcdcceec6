"""What a model's two stages leave to each other, with each stage's outcome scripted."""

from types import SimpleNamespace

from kernelopt.engine.backends.graph.backend import GraphBackend
from kernelopt.engine.backends.inductor.backend import InductorBackend
from kernelopt.engine.backends.summary import stopped
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.matches import Form, Match
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.types import Settings
from kernelopt.engine.model_pipeline import ModelPipeline
from kernelopt.engine.pipeline import Pipeline
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.journal import Journal
from tests.support.folders import H200, NET

PAUSED, KEPT = stopped(NET, "paused", "agents", ""), stopped(NET, "kept", "no-gain", "")
UNDECIDED = stopped(NET, "kept", "gate", "", exit_code=3)
MATCH = Match("rule", "", (), (Form("rule", "form", ""),), ("net.py:1",), ("0:node",), 1)


def test_an_undecided_graph_stage_is_not_redone_until_the_agents_have_ended(tmp_path, monkeypatch):
    def resume(graph, kernels):
        """Return the stages that ran, and the outcome."""

        def run_stage(self, was_unconfirmed):
            ran.append("graph" if isinstance(self._backend, GraphBackend) else "kernels")
            return graph if ran[-1] == "graph" else kernels

        ran, workspace = [], SimpleNamespace(clock=Clock(600, lambda _: None))
        monkeypatch.setattr(Pipeline, "_run", run_stage)
        shared = Settings(library_calls="compete"), Journal(tmp_path / "journal.jsonl"), NET
        pruner = SimpleNamespace(is_refreshing=lambda _: False)
        model = InductorBackend(workspace, *shared, Checkout(tmp_path), pruner)
        model.pool, model._profiled = None, Capture(H200, "", "net.py", matches=(MATCH,))
        result = ModelPipeline(model).run().result
        return ran, result.outcome, result.is_final

    assert resume(PAUSED, None) == (["graph"], "paused", False)
    assert resume(UNDECIDED, PAUSED) == (["graph", "kernels"], "paused", False)
    assert resume(None, PAUSED) == (["kernels"], "paused", False)
    assert resume(None, KEPT) == (["kernels"], "kept", False)
    assert resume(KEPT, KEPT) == (["graph", "kernels"], "kept", True)
