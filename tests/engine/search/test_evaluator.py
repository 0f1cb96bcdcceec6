"""Launch plans through gates 1 and 2, on real workers. With a GPU, they run on it."""

from dataclasses import replace

import pytest

from kernelopt.engine.core.plan import Candidate, Scratch
from kernelopt.engine.core.types import Recipe
from kernelopt.engine.gates import static
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.search import evaluator
from kernelopt.engine.store.journal import Journal, Trial
from tests.support.engine import captured_source, edited, with_step

pytestmark = pytest.mark.xdist_group("candidates")

MODEL = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(40, 40, bias=False)

    def forward(self, x):
        for _ in range(3):
            x = self.linear(x.sin())
        torch._dynamo.graph_break()
        return x.square().sum(-1)

def build():
    # The sizes are aligned, since Inductor decides by a timing whether to pad a matmul on a GPU.
    return Net(), torch.randn(28, 40)
"""
STORE = "    tl.store("


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        yield net


@pytest.fixture
def sine(net):
    return next(
        r for r in net.capture.regions if not r.buffers[0].is_written and "sin" in r.kernels[0]
    )


def before_store(plan, *lines):
    return edited(plan, STORE, "".join(f"    {line}\n" for line in lines) + STORE)


def test_capture_crosses_graph_breaks_and_counts_repeats(net):
    assert [(call.name, call.count) for call in net.capture.library_calls] == [
        ("extern_kernels.mm", 3)
    ]
    repeats = sorted(len(r.starts) for r in net.capture.regions if "sin" in r.kernels[0])
    assert repeats == [1, 2]  # the first reads the input, and the others work in place
    assert net.region("sum").starts == (6,)


def test_another_order_of_summation_is_judged_against_float64(net):
    region = net.region("sum")
    thirds = [f"tl.sum(tl.where(r0_index % 3 == {rest}, tmp4, 0), 1)" for rest in range(3)]
    verdict = net.try_plan(
        region, edited(region.baseline, "tl.sum(tmp4, 1)", f"({' + '.join(thirds)})")
    )
    assert verdict.passed and "as close to float64" in verdict.reason


@pytest.mark.parametrize(
    "lines, gate, rule",
    [
        (["import os"], "static", "allowlist"),
        (["tmp1 = eval('tmp1')"], "static", "allowlist"),
        (["tl.core.builtins.print(tmp1)"], "static", "allowlist"),
        (["tl.store(in_ptr0 + x0, tmp1, xmask)"], "static", "mutation"),
        (["tmp1 = tmp1.to(tl.float16).to(tl.float32)"], "static", "precision"),
        (["tmp1 += 0 * tl.rand(0, x0)"], "static", "randomness"),
        (["tmp1 += tl.arange(0, 3)"], "static", "compile"),
        (["tmp1 = -tmp1"], "correctness", "screen"),
        (["tmp1 *= 1.00001"], "correctness", "rms"),
        (["tmp1 = tl.where(tmp0 == tmp0, tmp1, 0)"], "correctness", "non-finite"),
        (["tl.store(out_ptr0 + xnumel, 1.0)"], "correctness", "bounds"),
        (["tl.store(out_ptr0 + xnumel, tl.load(in_ptr0 + xnumel))"], "correctness", "bounds"),
    ],
)
def test_a_faulty_body_is_refused(net, sine, lines, gate, rule):
    verdict = net.try_plan(sine, before_store(sine.baseline, *lines))
    assert (verdict.name, verdict.status, verdict.rule) == (gate, "failed", rule), verdict.reason


def test_batches_that_compiled_together_are_screened_without_the_compiler(net, sine, monkeypatch):
    lines = {sine: ["ahead = 1"], net.region("sum"): ["ahead = tl.arange(0, 3)", "import os"]}
    batches = {
        net.site(region): [
            Candidate(before_store(region.baseline, line), Recipe("test"), "") for line in each
        ]
        for region, each in lines.items()
    }
    net.evaluator.compile_ahead(batches, 60)
    monkeypatch.setattr(net.pool.compiler, "ask", None)
    trials = [trial for it in batches.items() for _, trial in net.evaluator.screen(*it)]
    assert [it.verdict and it.verdict.rule for it in trials] == [None, "allowlist", "compile"]


@pytest.mark.parametrize("change", [{"gpu": "another GPU"}, {"torch": "9.0"}, {"triton": "9.0"}])
def test_a_trial_holds_only_on_the_machine_that_ran_it(net, sine, change):
    site, context = net.site(sine), net.evaluator.context
    candidate = Candidate(before_store(sine.baseline, "tmp1 += 0"), Recipe("test"), "adds zero")
    [(_, trial)] = net.evaluator.screen(site, [candidate])
    reopened = replace(context, journal=Journal(context.journal.path))
    moved = replace(reopened, environment=replace(context.environment, **change))
    assert evaluator.Evaluator(reopened).recall(site, candidate, "screen") == trial
    assert evaluator.Evaluator(moved).recall(site, candidate, "screen") is None


def test_a_screening_from_an_earlier_try_does_not_stand_for_gate_1(net, sine, tmp_path):
    plan = before_store(sine.baseline, "tmp1 = tmp1.to(tl.float16).to(tl.float32)")
    candidate, journal = Candidate(plan, Recipe("test"), "rounds"), Journal(tmp_path / "journal")
    journal.append(Trial(net.target.name, sine.id, candidate.id, "screen", "test", "", time_ms=1.0))
    resumed = evaluator.Evaluator(replace(net.evaluator.context, journal=journal))
    assert resumed.prove(net.site(sine), candidate) is None
    assert resumed.recall(net.site(sine), candidate, "gates").verdict.rule == "precision"


@pytest.mark.parametrize("stage", ["screen", "gates"])
@pytest.mark.parametrize(("rule", "is_repeated"), [("memory", True), ("rms", False)])
def test_a_resumed_run_repeats_a_trial_that_ran_out_of_memory(
    net, sine, tmp_path, stage, rule, is_repeated
):
    candidate = Candidate(before_store(sine.baseline, "tmp1 += 0"), Recipe("test"), "adds zero")
    site, journal = net.site(sine), Journal(tmp_path / "journal")
    named = net.target.name, sine.id, site.trial_key(candidate, stage), stage, "test", ""
    journal.append(Trial(*named, failed("correctness", rule, "")))
    resumed = evaluator.Evaluator(replace(net.evaluator.context, journal=journal))
    assert bool(resumed.prove(site, candidate)) == is_repeated


def test_the_float64_reference_compiles_ahead(net):
    [[binary]] = net.evaluator.compile([net.site(net.region("sum")).reference_jobs()], 60)
    assert not binary.error and binary.arithmetic == ("f64",)


def test_a_compilers_refusal_quotes_the_line(net, sine):
    line = "tmp1 += tl.arange(0, 3)"
    assert f"(at `{line}`)" in net.try_plan(sine, before_store(sine.baseline, line)).reason


def test_a_plan_that_breaks_the_contract_is_refused(net, sine):
    plan = sine.baseline
    first, *rest = plan.steps[0].arguments
    faults = {
        "grid": with_step(plan, grid=("1", "70000", "1")),
        "contract": with_step(plan, grid=("__import__('os').getpid()", "1", "1")),
        "precision": replace(plan, scratch=(Scratch("scratch0", "bfloat16", "8"),)),
        "alignment": with_step(
            plan, arguments=(first, rest[0], replace(rest[1], value="1121", divisible=True))
        ),
    }
    assert {rule: net.try_plan(sine, fault).rule for rule, fault in faults.items()} == {
        r: r for r in faults
    }
    retyped = with_step(plan, arguments=(replace(first, type="*fp16"), *rest))
    assert net.try_plan(sine, retyped).rule == "contract"


SPIN = ["while tl.load(in_ptr0, volatile=True) < 1e30:", "    tl.store(out_ptr0, 0.0)"]
UNROLL = ["for _ in tl.static_range(100000000):", "    tmp1 = tl_math.sin(tmp1)"]
CASUALTIES = {
    "a hang": (lambda plan: before_store(plan, *SPIN), {"timeout"}),
    "an illegal address": (
        lambda plan: before_store(plan, "tl.store(out_ptr0 + (1 << 44), 1.0)"),
        {"crash", "error"},
    ),
    "too much memory": (
        lambda plan: replace(plan, scratch=(Scratch("scratch0", "float32", str(1 << 46)),)),
        {"memory"},
    ),
    "an endless compile": (lambda plan: before_store(plan, *UNROLL), {"compile"}),
}


@pytest.mark.parametrize("name", CASUALTIES)
def test_a_fatal_candidate_costs_one_trial(net, sine, name, monkeypatch):
    make, rules = CASUALTIES[name]
    with monkeypatch.context() as patch:
        patch.setattr(evaluator, "SCREEN_TIMEOUT_S", 4)
        # On a GPU, gate 1 knows the call's peak, and would refuse the scratch before it is tried.
        patch.setattr(static, "check_memory", lambda *_: None)
        verdict = net.try_plan(sine, make(sine.baseline), seconds=5)
    assert verdict.status == "failed" and verdict.rule in rules, verdict.reason
    assert net.try_plan(sine, before_store(sine.baseline, f"# after {name}")).passed
