"""Edits of hand-written kernels as text."""

from types import SimpleNamespace

import pytest

from kernelopt.engine.backends.handwritten.helion.text import HelionSubject
from kernelopt.engine.backends.handwritten.triton.site import TritonSite
from kernelopt.engine.backends.handwritten.triton.text import TritonSubject
from kernelopt.engine.core.plan import Argument, Step
from kernelopt.engine.core.recording import Call, Case, Edit, Launch, LaunchExpression
from kernelopt.engine.core.types import Settings
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.search import warm_start
from kernelopt.engine.search.site import Winner
from kernelopt.engine.store.tuning_cache import TuningCache
from tests.engine.agents.toy import CARD

BODY = """\
def double(x, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, 2 * tl.load(x + i))
"""
SOURCE = f"""\
import triton
import triton.language as tl

@triton.jit
{BODY}
def run(x):
    double[(8,)](x, BLOCK=128)
"""
STEP = Step("double", (Argument("x", "*bf16", "bfloat16"),), {"BLOCK": 128}, ("8", "1", "1"), {})
SITE = LaunchExpression(0, (("x", "(torch.bfloat16, 4, 256)"),), ("x", "BLOCK"))
LAUNCH = Launch("triton", "k.py", "double", STEP, SITE)
CASE = Case(Call("", "k.py", "run", "", 2048, ()), LAUNCH)


def site_of(source=SOURCE, cache=None):
    workspace = SimpleNamespace(tuning_cache=cache)
    context = SimpleNamespace(settings=Settings(), environment=CARD, workspace=workspace)
    return TritonSite(CASE, context, SimpleNamespace(read=lambda path: source.encode()))


def subject_of(kind, *winners):
    return kind(site_of(), SimpleNamespace(context=None), winners)


def read(code):
    edit = subject_of(TritonSubject).build(code, "why")
    site_of().check(edit)
    return edit


def test_the_start_reads_back_as_the_same_edit_with_no_second_kernel():
    start = Winner(site_of(), Edit("settings", "", {"num_warps": 8}), None, 2.0, 1.0)
    task = subject_of(TritonSubject, start).task()
    assert read(task.code) == Edit("agents", "why", {"num_warps": 8})
    assert task.bytes_moved == 2048 and "def run(x)" in task.contract


def test_a_new_body_comes_with_its_own_grid():
    body = BODY.replace("2 * tl.load(x + i)", "tl.load(x + i) + tl.load(x + i)")
    edit = read(f"import triton\n@triton.jit\n{body}\nconfigure(BLOCK=256, grid=(1024 // BLOCK,))")
    assert (edit.body, edit.settings, edit.grid) == (body.rstrip(), {"BLOCK": 256}, (4,))


@pytest.mark.parametrize(
    "code, rule",
    [
        (f"import os\n{BODY}", "allowlist"),
        (f"{BODY}    open('file')\n", "allowlist"),
        (BODY + BODY, "allowlist"),
        (BODY.replace("(x, BLOCK", "(x, y, BLOCK").replace("2 *", "3 *"), "contract"),
        ("configure(enable_fp_fusion=0)", "contract"),
        ("configure(num_warps=__import__('os').getpid())", "contract"),
    ],
)
def test_a_triton_draft_out_of_form_is_refused(code, rule):
    with pytest.raises(Refusal) as refused:
        read(code)
    assert refused.value.rule == rule


def test_a_winning_body_is_proposed_again_until_the_kernel_changes(tmp_path):
    cache = TuningCache(tmp_path)

    def proposed(source):
        site = site_of(source, cache)
        return [*warm_start.same_site(SimpleNamespace(site=site, context=site.context))]

    edit = read(BODY.replace("2 *", "2.0 *"))
    warm_start.save(cache, [Winner(site_of(), edit, None)])
    assert proposed(f"# a comment\n{SOURCE}") == [[edit]]
    assert proposed(SOURCE.replace("2 *", "3 *")) == []


def test_a_helion_config_is_read_as_plain_values():
    code = "helion.Config(block_sizes=(1, 64), reduction_loops=[None], pid_type='flat')"
    settings = {"block_sizes": [1, 64], "reduction_loops": [None], "pid_type": "flat"}
    assert subject_of(HelionSubject).build(code, "why") == Edit("agents", "why", settings)


@pytest.mark.parametrize(
    "code",
    [
        "import os\nhelion.Config()",
        "helion.Config(advanced_controls_file='controls')",
        "helion.Config(pid_type='../elsewhere')",
        "helion.Config(num_warps=len('ab'))",
        "helion.Config(**{})",
    ],
)
def test_a_helion_draft_out_of_form_is_refused(code):
    with pytest.raises(Refusal):
        subject_of(HelionSubject).build(code, "why")


def test_the_contract_says_where_the_body_is_fixed():
    site = site_of(SOURCE.replace("double[", "kernels.double["))
    start = Winner(site, Edit("settings", "", {"num_warps": 8}), None, 2.0, 1.0)
    task = TritonSubject(site, SimpleNamespace(context=None), [start]).task()
    assert task.code.startswith("configure(") and "body cannot be changed" in task.contract
    assert "cannot be changed" not in subject_of(TritonSubject, start).task().contract
