"""Kernels that take a library call over, on the calls that Inductor really makes."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from kernelopt.engine import report
from kernelopt.engine.backends.inductor.backend import InductorBackend
from kernelopt.engine.codegen.ir import Unsupported
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.measurements import Screening
from kernelopt.engine.core.plan import Candidate, count_scratch_bytes
from kernelopt.engine.core.protocol import ExamineModel, LoadPatched, Screen
from kernelopt.engine.core.types import Profile, Recipe, Result, TargetResult
from kernelopt.engine.gates import correctness, static
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.search.site import Winner
from tests.engine.codegen.support import has_recipe
from tests.support.cli import SOURCE
from tests.support.engine import captured_source, edited
from tests.support.recipes import rebuild_all

pytestmark = [pytest.mark.usefixtures("no_gpu"), pytest.mark.xdist_group("compete")]

MODEL = """
import torch
import torch.nn.functional as F

class Net(torch.nn.Module):
    def forward(self, x, weight, bias, image, filters, other, query, key, left, right):
        hidden = F.relu(F.linear(x, weight, bias) - 0.5)
        torch._dynamo.graph_break()
        pooled = F.max_pool2d(F.conv2d(image, filters, padding=1).relu(), 2)
        torch._dynamo.graph_break()
        total = (F.linear(x[:5], other, bias) * 2).mean(1)
        torch._dynamo.graph_break()
        return hidden, pooled, total, F.scaled_dot_product_attention(query, key, key), left @ right

def build():
    shapes = [(37, 70), (45, 70), (45,), (1, 3, 12, 12), (8, 3, 3, 3), (45, 70)]
    shapes += [(1, 2, 33, 72), (1, 2, 40, 72), (3, 20, 40), (3, 40, 21)]
    return Net(), tuple(map(torch.randn, shapes))
"""
CROPPED = """
import torch

class Net(torch.nn.Module):
    def forward(self, signal, filters):
        return torch.conv_transpose1d(signal, filters, stride=2)[..., 1:].tanh()

def build():
    return Net(), (torch.randn(2, 3, 20), torch.randn(3, 4, 3))
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with captured_source(tmp_path_factory.mktemp("net"), MODEL) as net:
        net.kept = net.capture
        net.capture = net.capture.with_library_regions()
        yield net


def choose(net, rule=None, use_tma=False, **parameters):
    """Return the first such choice's plan, for the longest region that has one."""
    regions = sorted(net.kept.library_regions, key=lambda region: -len(region.kernels))
    return next(
        (region, each.plan)
        for region in regions
        for each in find_choices(region)
        if has_recipe(each, rule, **parameters) and each.config.get("use_tma", False) == use_tma
    )


def test_every_rule_gives_the_librarys_result(net):
    for wanted in (
        {"rule": "fp16x3-on-load", "call": "addmm", "epilogue": "pointwise"},
        {"call": "addmm", "use_tma": True},
        {"call": "bmm"},
        {"call": "attention"},
        {"rule": "implicit-gemm", "prologue": "copies", "epilogue": "pooling"},
        {"rule": "direct-convolution", "prologue": "copies", "epilogue": "pooling"},
        {"rule": "native-layout"},
        {"rule": "algebra"},
    ):
        region, plan = choose(net, **wanted)
        static.check_plan(region, plan)
        assert correctness.screen(net.pool.runner.ask(Screen(region.id, plan))) is None, wanted


@pytest.mark.parametrize("rule, epilogue", [("fp16x3", "pointwise"), ("implicit-gemm", None)])
def test_it_passes_gates_1_and_2(net, rule, epilogue):
    verdict = net.try_plan(*choose(net, rule, prologue=None, epilogue=epilogue))
    assert verdict.passed, verdict.reason


def test_each_rule_logs_what_it_gave_or_why_it_was_skipped(net, caplog):
    region, _ = choose(net, call="bmm")
    with caplog.at_level("DEBUG", find_choices.__module__):
        found = find_choices(region)
    results = {rule: result for rule, kernels, result in (r.args for r in caplog.records)}
    assert isinstance(results["algebra"], Unsupported) and results["matmul"] == len(found)


@pytest.mark.slow
def test_without_its_exact_path_the_split_is_refused_on_a_wide_range(net):
    region, plan = choose(net, call="bmm")
    verdict = net.try_plan(region, edited(plan, ">= 8.0 * losses", ">= 0.0"))
    assert verdict.rule == "rms" and "wide-range" in verdict.reason


def test_lower_precision_is_refused_against_an_fp32_baseline(net):
    region, plan = choose(net, call="bmm")
    assert net.try_plan(region, replace(plan, scheme=None)).rule == "precision"
    in_tf32 = edited(plan, 'precision="ieee"', 'precision="tf32"')
    verdict = net.try_plan(region, replace(in_tf32, steps=plan.steps[-1:]))
    assert verdict.rule == "precision" and "tf32" in verdict.reason


def test_the_screen_allows_for_a_baseline_in_tf32():
    rounded, wrong = (Screening({"float32": by}, None, None) for by in (2e-3, 0.1))
    assert correctness.screen(rounded) and correctness.screen(wrong, is_coarse=True)
    assert correctness.screen(rounded, is_coarse=True) is None


@pytest.mark.slow
def test_a_crop_across_the_phases_of_a_transposed_convolution_is_not_fused(tmp_path):
    with captured_source(tmp_path, CROPPED) as net:
        found = [each for r in net.capture.library_regions for each in find_choices(r)]
    assert found and not any(each.parameters["epilogue"] for each in found)


def test_scratch_beyond_the_allowed_share_is_refused(net):
    region, plan = choose(net, call="bmm")
    needed = count_scratch_bytes(plan, {})
    static.check_memory(region, plan, 4 * needed, 0.25)
    with pytest.raises(Refusal, match="25%") as refused:
        static.check_memory(region, plan, 4 * needed, 0.2)
    assert refused.value.rule == "scratch"


def test_algebra_needs_a_plain_sum_and_can_be_turned_off(net):
    summed, _ = choose(net, "algebra")
    for region in net.kept.library_regions:
        assert any(o.plan.scheme == "algebra" for o in find_choices(region)) == (region == summed)
    assert all(o.plan.scheme != "algebra" for o in find_choices(summed, algebra=False))
    squared = summed.baseline.source.replace("tmp0 * tmp1", "tmp0 * tmp0")
    assert squared != summed.baseline.source
    found = find_choices(replace(summed, baseline=replace(summed.baseline, source=squared)))
    assert all(each.plan.scheme != "algebra" for each in found)


def test_keep_has_no_region_with_a_library_call_and_takes_no_plan_that_makes_one(net):
    assert not any(region.library for region in net.kept.regions)
    _, plan = choose(net, "native-layout")
    region = net.kept.regions[0]
    for changes in ({"library": plan.library}, {"scheme": "split-fp16"}):
        with pytest.raises(Refusal) as refused:
            static.check_plan(region, replace(region.baseline, **changes))
        assert refused.value.rule == "library"


@pytest.mark.slow
def test_the_shipped_runtime_takes_over_these_calls_and_no_others(net):
    chosen = [{"call": "addmm", "use_tma": True, "epilogue": "pointwise"}, {"call": "attention"}]
    chosen += [{"rule": "native-layout"}, {"rule": "algebra"}]
    winners = [
        net.winner(region, plan) for region, plan in (choose(net, **wanted) for wanted in chosen)
    ]
    request = net.stage(winners).request
    launches = net.pool.confirmer.ask(request)
    assert isinstance(request, LoadPatched) and not launches.misses
    assert launches.taken_over == len(launches.hits) == 4
    assert launches.candidate_library_calls == launches.baseline_library_calls
    examination = net.pool.confirmer.ask(ExamineModel(0, "model"))
    assert correctness.judge(examination, generated=False).passed


def test_the_report_names_what_was_replaced_and_when_competing_may_pay(net):
    region, plan = choose(net, "fp16x3", epilogue="pointwise")
    candidate = Candidate(plan, Recipe("test"), "split")
    winner = Winner(net.site(region), candidate, net.evaluator.examine(net.site(region), candidate))
    target = replace(
        TargetResult("net", "net.py", "model", "improved", ""),
        replacements=(InductorBackend.describe(winner),),
    )
    text = report.render(Result((target,))).replace("\\", "")
    assert "| addmm of float32 [45], [37, 70], [70, 45] | 1 |" in text
    assert "{:.2e} | {:.2e}".format(*target.replacements[0].errors) in text
    assert "**Scratch memory:** up to 42,641 bytes" in text
    reordered = replace(
        winner, candidate=Candidate(choose(net, "algebra")[1], Recipe("test"), "reordered")
    )
    target = replace(target, replacements=(InductorBackend.describe(reordered),))
    assert "by exact algebra" in report.render(Result((target,)))

    for competing, is_hinted in ((3.2, True), (1.2, False)):
        kept = replace(
            target, outcome="kept", replacements=(), profile=Profile(1.0, 1.1, 1.0, competing)
        )
        assert ("compete` looks worth trying" in report.render(Result((kept,)))) == is_hinted


@pytest.mark.slow
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("sizes", ["static", "ranged"])
def test_random_shapes_and_layouts_match_float64(sizes, on_gpu):
    env = {**os.environ, "PYTHONPATH": str(SOURCE), "TRITON_INTERPRET": str(int(not on_gpu))}
    if on_gpu:
        del env["CUDA_VISIBLE_DEVICES"]
    script = Path(__file__).with_name("random_calls.py")
    command = [sys.executable, script, "17", sizes]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["wrong"] == []
    assert {"direct-convolution", "sliding-depthwise", "fp16x3"} <= {
        it["rule"] for it in found["tried"]
    }
    if sizes == "ranged":
        assert {"fp16x3-patch-gemm", "tf32-patch-gemm"} <= {it["rule"] for it in found["tried"]}
    for option in ("packs_input", "pairs_phases"):
        assert any(each.get(option) for each in found["tried"]), option
    unpacked = {each["rule"] for each in found["tried"] if each.get("unpacked_weights")}
    assert unpacked == {"direct-convolution", "sliding-depthwise", "implicit-gemm"}


def test_every_candidate_is_rebuilt_from_its_recipe(net):
    regions = sorted(net.kept.library_regions, key=lambda region: len(region.kernels))
    longest = {region.starts[0] + region.library.position: region for region in regions}
    matmuls = {"fp16x3", "fp16x3-on-load", "algebra"}
    convolutions = {"implicit-gemm", "direct-convolution", "native-layout"}
    assert rebuild_all(net, longest.values()) == matmuls | convolutions
