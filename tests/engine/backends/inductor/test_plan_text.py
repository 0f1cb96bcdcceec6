"""Launch plans are shown to the agents as text, and read back."""

from dataclasses import replace

import pytest

from kernelopt.engine.backends.inductor import headroom, plan_text
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.core.measurements import Capture
from kernelopt.engine.core.plan import (
    Argument,
    Buffer,
    LaunchPlan,
    Library,
    Pointer,
    Region,
    Scratch,
    Step,
    View,
)
from kernelopt.engine.gates import static
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.search.site import Winner
from tests.engine.agents.toy import CARD

KERNEL = """\
@triton.jit
def copy(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)  # kept
    tl.store(y + i, tl_math.abs(tl.load(x + i, i < n)), i < n)
"""
STEP = Step(
    "kernelopt_abs_0",
    (Argument("x", "*fp32", "p0", True), Argument("y", "*fp32", "p1"), Argument("n", "i32", "n0")),
    {"BLOCK": 64},
    ("cdiv(n0, BLOCK)", "1", "1"),
    {"num_warps": 2, "num_stages": 1, "enable_fp_fusion": False},
)


def region(name="r", start=0, kernels=1, time_ms=None):
    buffers = Buffer("float32", 99, True, False, False), Buffer("float32", 99, False, True, True)
    pointers = Pointer(0, 0, (99,), (1,)), Pointer(1, 0, (99,), (1,))
    plan = LaunchPlan(KERNEL.replace("copy", STEP.kernel), (STEP,))
    sizes, moved = (99,), 4_000_000_000  # a limit of 1 ms
    return Region(
        name, "", sizes, ("k",) * kernels, plan, buffers, pointers, (start,), moved, time_ms
    )


def read(*lines, top="", where=None):
    body = "".join(f"    {line}\n" for line in lines or ["copy[(1,)](p0, p1, n0, 128)"])
    where = where or region()
    plan = plan_text.read(where, f"{top}\n{KERNEL}\ndef launch(p0, p1, n0):\n{body}")
    static.check_plan(where, plan)
    return plan


def test_what_the_agents_are_shown_reads_back_as_the_same_launch():
    plan = plan_text.read(region(), plan_text.render(region(), region().baseline))
    [step] = plan.steps
    assert (step.kernel, step.arguments, step.options) == (
        STEP.kernel,
        STEP.arguments,
        STEP.options,
    )
    assert step.grid == ("cdiv(n0, (64))", "1", "1") and "# kept" in plan.source


def test_scratch_and_sizes_are_worked_out_and_the_kernels_name_is_ours():
    plan = read(
        "BLOCK = 2 * 16",
        "grid = (triton.cdiv(96, BLOCK),)",
        'between = scratch("float32", 3 * BLOCK)',
        "copy[grid](p0, between, 96, BLOCK=BLOCK)",
        "copy[3, 1](between, p1, 4294967296, BLOCK, num_warps=8)",
        top="# coding: utf-7\nimport triton\nimport triton.language as tl",
    )
    first, second = plan.steps
    assert plan.scratch == (Scratch("scratch0", "float32", "96"),) and first.grid == second.grid
    assert first.arguments[1:] == (
        Argument("y", "*fp32", "scratch0", divisible=True),
        Argument("n", "i32", "96", divisible=True),
    )
    assert (second.arguments[2].type, second.options["num_warps"]) == ("i64", 8)
    assert first.kernel == second.kernel == "kernelopt_abs_0" and "def copy" not in plan.source
    assert "as tl_math" in plan.source and "coding" not in plan.source


def test_launch_may_read_its_sizes_from_the_pointers():
    first, second = read(
        "source = p0",
        "(length,) = source.shape",
        "BLOCK = min(next_power_of_2(length), 256)",
        "copy[(cdiv(p1.numel(), 50),)](source, p1, length * p0.stride(-1), BLOCK)",
        "copy[(p1.stride()[0],)](p0, p1, p1.shape[0], max(16, triton.next_power_of_2(64)))",
        where=replace(region(), sizes=()),
    ).steps
    assert (first.grid[0], first.arguments[2].value, first.constants) == ("2", "99", {"BLOCK": 128})
    assert (second.grid[0], second.arguments[2].value) == ("1", "99")
    assert second.constants == {"BLOCK": 64}


@pytest.mark.parametrize(
    "line", ["a = p0.shape[1]", "a = p0.shape[:1]", "a = min()", "a, b = p0.shape", "a = s.numel()"]
)
def test_a_size_that_no_pointer_has_is_refused(line):
    lines = "s = scratch('float32', 8)", line, "copy[1](p0, p1, 9, 64)"
    with pytest.raises(Refusal) as refused:
        read(*lines, where=replace(region(), sizes=()))
    assert refused.value.rule == "contract" and line in str(refused.value).replace("(a, b)", "a, b")


def test_a_persistent_kernel_takes_descriptors_and_the_number_of_sms():
    [step] = read(
        "rows = descriptor(p0, (n0 // 33, 32), (2 * 2, 32))",
        "copy[(2 * multiprocessors,)](rows, p1, n0, (1, (True, 2)))",
    ).steps
    assert step.arguments[0] == Argument(
        "x", "tensordesc<fp32[4, 32]>", "p0", rows=("n0 // 33", 32)
    )
    assert (step.grid[0], step.constants) == ("2 * multiprocessors", {"BLOCK": (1, (True, 2))})


def test_a_draft_gets_the_templates_that_it_calls_unless_it_defines_them():
    calls = "@triton.jit\ndef unpack(tile_of):\n    return unpack_slice(tile_of, 0, 1, tl.float16)"
    own = "@triton.jit\ndef pick_slice(tile, at, SLICES):\n    return -tile"
    stock, changed = read(top=calls), read(top=f"{calls}\n{own}")
    assert (
        "def pick_slice" in plan_text.render_templates(stock) and "def tile_of" not in stock.source
    )
    assert changed.source.count("def pick_slice") == 1 and own in plan_text.render(
        region(), changed
    )
    assert "def unpack_slice" not in plan_text.render(region(), changed)


HELPER = "@triton.jit\ndef helper(n):\n    "
POLLING_TEMPLATE = "@triton.jit\ndef pick_slice(n):\n    return tl.atomic_add(n, 0)"


@pytest.mark.parametrize(
    "lines, top, rule",
    [
        ([], "import os", "allowlist"),
        ([], "import triton; import os", "allowlist"),
        ([], "x = " + "+".join("1" * 5000), "compile"),
        ([], "# \u202e", "allowlist"),
        ([], "def (", "compile"),
        ([], "def wait(n):\n    while tl.atomic_add(n, 0) < 9: pass", "allowlist"),
        ([], "def wait(n):\n    for _ in range(9): m = tl.load(n, volatile=True)", "allowlist"),
        ([], f"{HELPER}triton_helpers.x_grid_barrier(n)", "allowlist"),
        ([], f"{HELPER}tl.inline_asm_elementwise (n)", "allowlist"),
        ([], f"{HELPER}run = tl.inline_asm_elementwise\n    run(n)", "allowlist"),
        ([], f"{HELPER}draw = tl.rand\n    draw(n)", "randomness"),
        ([], f"{HELPER}unpack_slice(n)\n{POLLING_TEMPLATE}", "allowlist"),
        (["import os"], "", "contract"),
        (["pass"], "", "contract"),
        (["other[1](p0)"], "", "contract"),
        (["copy[1](p0, p1)"], "", "contract"),
        (["copy[1](p0, p1, p0.numel(), 64)"], "", "contract"),
        (["copy[1](p0, p1, 9, min(n0, 64))"], "", "contract"),
        (["a = 0x" + "f" * 4000], "", "compile"),
        (["copy[1](p0, p7, 9, 64)"], "", "contract"),
        (["copy[1](p0, p1, 9, 1e999)"], "", "contract"),
        (["copy[1](p0, p1, 9, 64, enable_fp_fusion=True)"], "", "contract"),
        (["copy[len('ab')](p0, p1, 9, 64)"], "", "contract"),
        (["a = 99", *["a = a * a"] * 40], "", "contract"),
        (["s = scratch('complex64', 8)"], "", "contract"),
        (["copy[1](p0, p1, multiprocessors, 64)"], "", "contract"),
        (["copy[1](p0, p1, 9, (((1,),),))"], "", "contract"),
        (["copy[1](descriptor(p0, [3, 32]), p1, 9, 64)"], "", "contract"),
        (["copy[1](descriptor(p7, [3, 32], [4, 32]), p1, 9, 64)"], "", "contract"),
        (["copy[1](descriptor(p0, [-4, -32], [4, 32]), p1, 9, 64)"], "", "contract"),
        (["copy[1](descriptor(p0, [4, 32], [4, 32]), p1, 9, 64)"], "", "contract"),
        (["copy[1](p0, descriptor(p1, [3, 32], [4, 32]), 9, 64)"], "", "alignment"),
        (["copy[1, 70000](p0, p1, 9, 64)"], "", "grid"),
        (["copy[1](p1, p0, 9, 64)"], "", "mutation"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_draft_out_of_form_is_refused(lines, top, rule):
    with pytest.raises(Refusal) as refused:
        read(*lines, top=top)
    assert refused.value.rule == rule


def test_the_agents_get_the_regions_with_the_most_left_to_gain():
    a, b, both = region("a", 0, 1, 4.0), region("b", 1, 1, 3.0), region("ab", 0, 2, 7.0)
    tuned, small = region("tuned", 2, 1, 9.0), region("small", 3, 1, 1.5)
    other = region("other", 4, 1, 5.0)
    capture = Capture(CARD, "", "", (a, b, both, tuned, small, other), time_ms=22.5)
    winners = [Winner(RegionSite(tuned, capture), None, None, baseline_ms=9.0, time_ms=1.1)]
    sites = [RegionSite(each, capture) for each in capture.regions]
    assert [site.region for site in headroom.choose(capture, sites, winners)] == [both, other]


@pytest.mark.parametrize(
    "dtype, time_ms, is_chosen",
    [("bfloat16", 6.0, False), ("bfloat16", 9.0, True), ("float32", 30.0, False)],
)
def test_a_library_call_is_chosen_only_if_a_draft_could_beat_it(dtype, time_ms, is_chosen):
    """It takes 5.4 ms at 16-bit tensor cores' rate, 16 ms as fp16x3, and 34 ms in plain fp32."""
    square = View.make_contiguous("p0", dtype, (12_000, 12_000))
    library, nothing = Library("mm", (square, square), square), LaunchPlan("", ())
    call = replace(region(time_ms=time_ms), library=library, baseline=nothing)
    capture = Capture(CARD, "", "", (call,), time_ms=time_ms)
    assert bool(headroom.choose(capture, [RegionSite(call, capture)], [])) == is_chosen
