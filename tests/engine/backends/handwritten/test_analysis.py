"""Which block sizes and rewrites a kernel's text allows."""

import textwrap

import libcst as cst
import pytest

from kernelopt.engine.backends.handwritten.edits.switches import SWITCHES
from kernelopt.engine.backends.handwritten.triton import blocks
from kernelopt.engine.backends.handwritten.triton.kernel import Kernel
from kernelopt.engine.backends.handwritten.triton.rewrites import REWRITES
from kernelopt.engine.core.plan import Argument, Step
from kernelopt.engine.core.recording import Call, Case, Edit, Launch, LaunchExpression
from kernelopt.engine.gates.verdicts import Refusal

ROW = "i = tl.arange(0, B)\nx += tl.program_id(0) * n\nv = tl.load(x + i, mask=i < n)\n"
FLAT = "pid = tl.program_id(0)\ni = pid * B + tl.arange(0, B)\nv = tl.load(x + i, mask=i < n)\n"
LOOP = "for s in range(0, n, B):\n    i = s + tl.arange(0, B)\n    v = tl.load(x + i, mask=i < n)\n"
STORE = "tl.store(y + i, v, mask=i < n)"


def kernel(body, grid_reads=None, rest=""):
    source = (
        f"@triton.jit\ndef k(x, y, n, B: tl.constexpr):\n{textwrap.indent(body, '    ')}\n"
        "def total(v):\n    return tl.sum(v)\n"
        "def f(x, y):\n    k[(6,)](x, y, 1000, B=1024)\n" + rest
    )
    arguments = (*(Argument(p, "*fp32", "float32") for p in "xy"), Argument("n", "i32", "1000"))
    step = Step("k", arguments, {"B": 1024}, ("6", "1", "1"), {})
    launch = Launch("triton", "m.py", "k", step, LaunchExpression(0, (), grid_reads=grid_reads))
    return Kernel.of(source, Case(Call("", "m.py", "f", "", 0, (launch,)), launch))


@pytest.mark.parametrize(
    ("body", "grid_reads", "is_free"),
    [
        (FLAT + STORE, None, True),
        (FLAT + STORE, ("B",), True),
        (LOOP, None, True),
        (LOOP.replace("0, n, B", "tl.cdiv(n, B)").replace("s +", "s * B +"), None, True),
        (ROW + STORE, None, False),
        (ROW + STORE, ("B",), False),
        (FLAT + STORE, (), False),  # the grid would not follow
        (FLAT + "tl.store(y + pid, tl.sum(v))", None, False),  # a slot for each program
        (LOOP + "tl.store(y + tl.arange(0, B), 0)", None, False),  # one pass covers the row
        (LOOP.replace("0, n, B", "n").replace("s +", "s * B +"), None, False),  # the host counts
        (FLAT + "helper(y, B)", None, False),
        ("n = tl.load(y)\n" + LOOP, None, True),
        ("n = tl.load(y)\n" + LOOP.replace(", mask=i < n", ""), None, False),  # whole blocks
    ],
)
def test_a_block_is_free_only_if_every_use_moves_on_by_it(body, grid_reads, is_free):
    assert bool(blocks.find_free(kernel(body, grid_reads))) == is_free


def test_a_fixed_grid_must_cover_exactly_the_same_elements():
    flat = kernel(FLAT + STORE)
    blocks.check(flat, Edit("", "", {"B": 512}, grid=(12,)))
    for size, grid in ((512, None), (512, (11,)), (4096, (2,))):
        with pytest.raises(Refusal) as refused:
            blocks.check(flat, Edit("", "", {"B": size}, grid=grid))
        assert refused.value.rule == "block"


@pytest.mark.parametrize(
    ("rewrite", "body", "applies"),
    [
        ("tile", ROW + STORE, True),
        ("tile", ROW + "v *= tl.load(x + 0)\n" + STORE, True),
        ("tile", ROW + "v *= tl.load(y)\n" + STORE, False),
        ("tile", ROW + "p = y\np += 1\nv *= tl.load(p)\n" + STORE, False),
        ("tile", ROW + "tl.store(y + i, v / tl.sum(v), mask=i < n)", False),
        ("tile", ROW + "tl.store(y + i, v / total(v), mask=i < n)", False),
        ("tile", ROW + "tl.store(x + n - i, v, mask=i < n)", False),
        ("tile", ROW + "tl.store(y + i, v)", False),
        ("tile", ROW + "tl.store(y, 1)", False),
        ("pipeline", LOOP + "    " + STORE, True),
        ("pipeline", LOOP + "    tl.store(x + i, v)", True),
        ("pipeline", LOOP + "    tl.store(x + i + B, v)", False),
        ("pipeline", LOOP + "    tl.store(y, tl.load(y) + 1)", False),
        ("pipeline", LOOP + "    tl.atomic_add(y + i, v)", False),
        ("pipeline", LOOP + "    helper(x + i)", False),
        ("pipeline", LOOP + "    helpers.put(x + i)", False),
        ("pipeline", LOOP + "    tl.store(i + B + x, v)", False),
        ("pipeline", LOOP + "    i += B\n    tl.store(x + i, v)", False),
        ("pipeline", "p = x\n" + LOOP + "    p += 1\n    tl.store(p + i, v)", False),
        ("pipeline", LOOP + "    tl.store(y + v, tl.load(y + v) + 1)", False),  # v may repeat
        ("pipeline", LOOP + "    tl.store(y + i, tl.load(x + v))", True),
    ],
)
def test_a_rewrite_applies_only_where_it_is_safe(rewrite, body, applies):
    assert REWRITES[rewrite].applies(kernel(body)) == applies


def test_a_kernel_with_a_second_launch_gets_no_new_parameter():
    second = "def g(x):\n    k[(1,)](x, x, 8, B=8)\n"
    assert not REWRITES["tile"].applies(kernel(ROW + STORE, rest=second))


@pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)
def test_every_rewrite_has_a_switch_that_undoes_it(rewrite):
    assert (switch := rewrite.switch) in SWITCHES
    original = cst.parse_module(ROW + LOOP.replace("in range", "in tl.range"))
    rewritten = original.visit(rewrite.transformer)
    assert rewritten.code != original.code == rewritten.visit(switch.undo).code
