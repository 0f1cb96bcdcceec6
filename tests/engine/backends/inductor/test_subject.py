"""The agents on regions with a library call, through real workers and a scripted LLM."""

from dataclasses import replace

import pytest

from kernelopt.engine.agents.stage import AgentStage
from kernelopt.engine.backends.inductor import plan_text
from kernelopt.engine.backends.inductor.headroom import choose
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.backends.inductor.subject import RegionSubject
from kernelopt.engine.codegen.library import tma_matmul
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.measurements import Binary
from kernelopt.engine.core.types import AgentSettings, Settings
from kernelopt.engine.gates import static
from kernelopt.engine.gates.verdicts import Refusal
from tests.engine.agents.toy import CARD
from tests.support import fake_llm
from tests.support.cli import kernelopt
from tests.support.engine import captured_source
from tests.support.fake_llm import draft
from tests.support.local_repo import LocalRepo
from tests.support.pretend_machine import make_python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("no_gpu"),
    pytest.mark.xdist_group("agents"),
]

MODEL = """
import torch
import torch.nn.functional as F

class Net(torch.nn.Module):
    def forward(self, x, weight, images, filters, left, right):
        return F.linear(x, weight).relu(), F.conv2d(images, filters, padding=1), left @ right

def build():
    narrow = [torch.randn(it).half() for it in [(37, 56), (40, 56), (1, 8, 6, 6), (16, 8, 3, 3)]]
    return Net(), (*narrow, torch.randn(16, 32), torch.randn(32, 16))
"""
PERSISTENT = """\
@triton.jit
def linear_relu(left, right, out, BLOCK: tl.constexpr):
    for number in tl.range(tl.program_id(0), 4, tl.num_programs(0), flatten=True):
        row, column = place_tile(number, 2, 2)
        total = tl.zeros([BLOCK, BLOCK], tl.float32)
        for start in range(0, 56, BLOCK):
            total = add_product(total, left, right, row * BLOCK, column * BLOCK, start, (0, 0))
        out.store([row * BLOCK, column * BLOCK], tl.where(total < 0, 0, total).to(out.dtype))

def launch(p0, p1, p2):
    BLOCK = 32
    left = descriptor(p0, [37, 56], [BLOCK, BLOCK])
    right = descriptor(p1, [40, 56], [BLOCK, BLOCK])
    linear_relu[(multiprocessors,)](left, right, descriptor(p2, [37, 40], [BLOCK, BLOCK]), BLOCK)
"""
MISSES_THE_TAIL = PERSISTENT.replace("0, 56, BLOCK", "0, 32, BLOCK")
IN_FP8 = f"""\
@triton.jit
def add_product(total, left, right, row, column, start, TRANSPOSED):
    a, b = left.load([row, start]), right.load([column, start]).T
    return tl.dot(a.to(tl.float8e4nv), b.to(tl.float8e4nv), total)

{PERSISTENT}"""
IN_TF32 = """\
@triton.jit
def multiply(left, right, out):
    at, along = tl.arange(0, 16), tl.arange(0, 32)
    a, b = tl.load(left + at[:, None] * 32 + along), tl.load(right + along[:, None] * 16 + at)
    tl.store(out + at[:, None] * 16 + at, tl.dot(a, b))

def launch(p0, p1, p2):
    multiply[(1,)](p0, p1, p2)
"""


@pytest.fixture
def llm(monkeypatch):
    with fake_llm.start(monkeypatch) as llm:
        yield llm


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    with (
        pytest.MonkeyPatch.context() as patch,
        captured_source(tmp_path_factory.mktemp("net"), MODEL) as net,
    ):
        patch.setattr(tma_matmul, "MIN_TILES", 0)
        net.capture = net.capture.with_library_regions()
        yield net


def find_subject(net, result_shape):
    """Return the region of the call that has such a result and the launch after it, if any."""
    calls = (it for it in net.capture.regions if it.library and len(it.kernels) <= 2)
    around = (it for it in calls if it.library.result.shape == result_shape)
    region = max(around, key=lambda it: len(it.kernels))
    return region, RegionSubject(net.site(region), net.evaluator, [])


def test_wrong_and_less_precise_drafts_are_refused_and_a_persistent_one_with_tma_passes(net, llm):
    _, subject = find_subject(net, (37, 40))
    llm.script["executor"] = [draft(MISSES_THE_TAIL), draft(IN_FP8), draft(PERSISTENT)]
    context = net.evaluator.context
    stage = AgentStage(Settings(llm="any", agents=AgentSettings()), context.journal, "net")
    found = stage.search(net.workspace, context.environment, [subject])
    first, after_wrong, after_fp8 = llm.asked("executor")
    assert "descriptor(p0, [37, 56]" in first and "def add_product" in first
    assert "the correctness gate: screen" in after_wrong
    assert "the static gate: precision" in after_fp8
    assert subject.prove(found[subject.id]).examined.passed


def test_a_draft_for_an_fp32_call_may_use_neither_tf32_nor_the_rules_fp16x3(net):
    region, subject = find_subject(net, (16, 16))
    split = find_choices(region)[0].plan
    assert split.scheme == "split-fp16" and "halves" not in subject.task().code
    for code in (IN_TF32, plan_text.render(region, split)):
        [trial] = subject.screen([subject.build(code, "")])
        assert (trial.verdict.name, trial.verdict.rule) == ("static", "precision")


def test_a_draft_may_not_sum_its_products_in_fp16(net):
    _, subject = find_subject(net, (37, 40))
    code = IN_FP8.replace(
        "tl.dot(a.to(tl.float8e4nv), b.to(tl.float8e4nv), total)",
        "total + tl.dot(a, b, out_dtype=tl.float16)",
    )
    [trial] = subject.screen([subject.build(code, "")])
    assert (trial.verdict.name, trial.verdict.rule) == ("static", "precision")


def test_an_fp16_output_does_not_let_a_draft_multiply_fp32_factors_in_fp16(net):
    region, _ = find_subject(net, (16, 16))
    stored = replace(region.buffers[-1], dtype="float16", is_written=True)
    region = replace(region, buffers=(*region.buffers, stored))
    with pytest.raises(Refusal) as refused:
        static.check_binaries(region, [Binary("multiply", narrowings=("f16",), dots=("f16",))], [])
    assert refused.value.rule == "precision"


def test_each_plan_of_the_rules_reads_back_as_the_same_launches(net):
    def list_launches(plan):
        return [replace(step, kernel="", options={}, tunable={}) for step in plan.steps]

    regions = [find_subject(net, shape)[0] for shape in [(37, 40), (1, 16, 6, 6)]]
    choices = {(it, choice.rule): choice.plan for it in regions for choice in find_choices(it)}
    drafted = {key: plan for key, plan in choices.items() if not (plan.library or plan.scheme)}
    assert {rule for _, rule in drafted} >= {"tma-gemm", "gemm", "implicit-gemm"}
    for (region, _), plan in drafted.items():
        read = plan_text.read(region, plan_text.render(region, plan))
        static.check_plan(region, read)
        assert (list_launches(read), read.scratch) == (list_launches(plan), plan.scratch)


@pytest.mark.parametrize("operations_per_byte, launches", [(1.0, 2), (1e6, 3)])
def test_only_a_memory_bound_call_comes_with_launches_that_no_rule_could_fuse(
    net, operations_per_byte, launches
):
    """An unrelated copy follows the matmul's ReLU."""
    calls = (it for it in net.capture.regions if it.library and it.library.result.shape == (37, 40))
    regions = tuple(replace(it, time_ms=len(it.kernels)) for it in calls)
    gpu = replace(CARD, operations_per_byte=operations_per_byte)
    capture = replace(net.capture, regions=regions, environment=gpu, time_ms=3.0)
    [site] = choose(capture, [RegionSite(it, capture) for it in regions], [])
    assert len(site.kernels) == launches


# Its mask is rewritten away. No rule takes on a 16-bit matmul that has nothing to fuse.
REWRITTEN = """import pretend_gpu
import torch
import torch._inductor.kernel.mm
from torch._inductor.select_algorithm import extern_kernels

def mm(*args, stock=torch.mm, **kwargs):
    pretend_gpu.Clock.ms += 8.0
    pretend_gpu.Clock.queued_ms += 8.0
    return stock(*args, **kwargs)

torch.mm = extern_kernels.mm = mm

class Net(torch.nn.Module):
    def forward(self, q, k, x, weight):
        mask = torch.ones(16, 16, dtype=torch.bool).tril()
        return torch.nn.functional.scaled_dot_product_attention(q, k, k, mask), x @ weight

def build():
    q, k, x, weight = map(torch.randn, [(1, 2, 16, 8), (1, 2, 16, 8), (16, 32), (32, 16)])
    return Net(), (q, k, x.half(), weight.half())
"""
WITH_A_TEMPLATE = """\
@triton.jit
def multiply(x, weight, out):
    at = tl.arange(0, 16)
    left, right = (x + 32 * at, at < 16), (weight + at, at < 16)
    tl.store(out + 16 * at[:, None] + at, dot_on_tensor_cores(left, right, 0, 32, 32, (1, 16), 32))

def launch(p0, p1, p2):
    multiply[(1,)](p0, p1, p2)
"""


def test_their_kernel_for_a_rewritten_graphs_library_call_ships_and_is_checked(llm, tmp_path):
    python, repo = make_python(tmp_path / "machine"), LocalRepo(tmp_path / "repo")
    repo.commit({"net.py": REWRITTEN})
    llm.script["executor"] = [draft(WITH_A_TEMPLATE)]
    flags = ("--library-calls", "compete", "--llm", "any", "--python", python)
    _, result = kernelopt(
        "optimize", f"{repo.path}/net.py:build", *flags, "--out", tmp_path / "run"
    )
    [target] = result["targets"]
    assert [each["proposer"] for each in target["replacements"]] == ["graph", "agents"], target
    repo.git("apply", tmp_path / "run/patch.diff")
    code, checked = kernelopt("check", "--repo", repo.path, "--python", python)
    assert (code, checked["targets"][0]["status"]) == (0, "current"), checked
