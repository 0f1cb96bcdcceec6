"""Kernels in Inductor's manner, written out here because no small model compiles to them."""

import ast
from dataclasses import replace

import pytest

from kernelopt.engine.codegen.ir import Stage, Store
from kernelopt.engine.codegen.ir.index import Axis, Index, extent
from kernelopt.engine.codegen.ir.operators import Operator
from kernelopt.engine.codegen.ir.values import TRUE, Load, Part, Reduce, not_negative, number, op
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.passes.fuse import fuse
from kernelopt.engine.codegen.passes.unsplit import unsplit
from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.core.plan import Buffer
from tests.engine.codegen.support import SIZE, region_of

GELU = ["tmp = libdevice.erf(tmp) + tl.full([1], 1.0, tl.float32)"]


@pytest.mark.parametrize(
    "bodies, fits",
    [
        ([["tmp = -tmp"] * 195], True),
        ([GELU * 60], False),
        ([GELU * 500], False),
        ([GELU * 5] * 6, False),
    ],
)
def test_a_long_chain_is_rewritten_or_refused_and_never_overflows_the_stack(bodies, fits):
    assert bool(find_schedules(region_of(*bodies))) == fits


def test_an_assertion_is_never_dropped():
    check = ["tmp1 = tmp.to(tl.int32)", 'tl.device_assert((0 <= tmp1) & (tmp1 < 9), "bounds")']
    assert find_schedules(region_of(check)) == []
    [first, *_] = find_schedules(region_of([*check, "tmp = tl.load(source + (tmp1), None)"]))
    assert "tl.device_assert" in first.plans[0].source


def test_no_warp_overwrites_an_input_before_the_others_have_loaded_it():
    region = region_of(["tl.store(source + (xindex), tmp + 1.0, None)"], outputs=[0, 1])
    body = ast.parse(find_schedules(region)[0].plans[0].source).body[-1].body
    calls = [ast.unparse(line.value.func) for line in body if isinstance(line, ast.Expr)]
    assert calls == ["tl.debug_barrier", "tl.store", "tl.store"]


def test_an_input_is_not_overwritten_in_another_order_than_it_is_read():
    flipped = [f"tmp = tl.load(source + ({SIZE - 1} - xindex), None)"]
    overwriting = [*flipped, "tl.store(source + (xindex), tmp, None)"]
    assert find_schedules(region_of(flipped))
    assert find_schedules(region_of(overwriting, outputs=[0, 1])) == []


def test_a_launch_is_not_fused_with_one_that_wrote_only_the_first_part_of_what_it_reads():
    region = region_of([], [f"tmp = tl.load(source + (xindex + {SIZE // 2}), None)"])
    source, _, target = region.buffers
    joined = Buffer("float32", 2 * SIZE, True, True, False)
    assert find_schedules(replace(region, buffers=(source, joined, target))) == []
    assert find_schedules(replace(region_of([], []), buffers=(source, joined, target)))


def test_nor_with_one_whose_part_has_holes_for_the_others():
    region = region_of([], [])
    gapped = region.baseline.source.replace("target + (xindex)", "target + (2 * xindex)", 1)
    source, _, target = region.buffers
    buffers = (source, Buffer("float32", 2 * SIZE, True, True, False), target)
    baseline = replace(region.baseline, source=gapped)
    assert find_schedules(replace(region, baseline=baseline, buffers=buffers)) == []


def test_unrolling_leaves_whole_a_reduction_inside_it_over_the_same_row():
    row = Axis("k", 3)
    element = Load("p0", row.index, TRUE, "0.0")
    moments = Reduce("moments", row.axes, TRUE, (element,))
    total = Reduce("sum", row.axes, TRUE, (op(Operator.SUB, element, Part(moments, 0)),))
    stage = rewrites.unroll(Stage((Store("p1", Index(), Part(total, 0)),)), [total])
    assert stage.reductions == [moments]


def test_chunks_and_their_states_become_one_reduction():
    within, chunk = Axis("k", 1000), Axis("c", 8)
    element = Load("p0", within.index + chunk.index * 1000, TRUE, "0.0")

    def after(outer):
        partial = Part(Reduce("sum", within.axes, TRUE, (element,)), 0)
        result = Part(Reduce(outer, chunk.axes, TRUE, (partial,)), 0)
        return unsplit(Stage((Store("p1", Index(), result),)), 2048).reductions

    [whole] = after("sum")
    assert extent(whole.over) == extent(whole.arguments[0].axes) == 8000
    assert len(after("max")) == 2


WITHIN, CHUNK = Axis("k", 1000), Axis("c", 8)
PLACE = WITHIN.index + CHUNK.index * 1000
INSIDE = not_negative(Index((), 7994) - PLACE)
ELEMENT = Load("p0", PLACE % 7995, INSIDE, "0.0")


def padded(value, fill=0.0):
    return op(Operator.WHERE, INSIDE, value, number(fill))


def unsplit_chunks(kind, *parts):
    """A row of 7,995 elements, reduced in 8 chunks of 1,000."""
    chunks = Reduce(kind, WITHIN.axes, TRUE, parts)
    merged = Reduce(kind, CHUNK.axes, TRUE, tuple(Part(chunks, at) for at in range(len(parts))))
    return unsplit(Stage((Store("p1", Index(), Part(merged, 0)),)), 2048)


@pytest.mark.parametrize(
    "kind, state, fill, length",
    [
        ("sum", (), 0.0, 7995),
        ("moments", (0.0, 1.0), 0.0, 7995),
        ("max", (), "float('-inf')", 7995),
        ("max", (), 0.0, 8000),
    ],
)
def test_the_padding_of_a_last_chunk_goes_only_if_it_counts_for_nothing(kind, state, fill, length):
    stage = unsplit_chunks(kind, *(padded(part, fill) for part in (ELEMENT, *map(number, state))))
    [reduce], [load] = stage.reductions, stage.loads
    assert extent(reduce.over) == length
    assert (load.mask is TRUE and load.index.is_one_to_one) == (length == 7995)


def test_chunks_that_are_padded_at_two_levels_become_one_row_of_the_true_length():
    within, middle, outer = Axis("k", 55), Axis("m", 22), Axis("c", 9)
    inner = within.index + middle.index * 55
    place = inner + outer.index * 1166
    is_inside, is_early = (
        not_negative(it * -1 + last) for it, last in ((inner, 1165), (place, 10485))
    )
    is_real = op(Operator.AND, is_early, is_inside)
    state = Load("p0", place % 10486, is_real, "0.0"), number(0.0), number(1.0)
    for condition in (is_real, is_inside):
        state = tuple(op(Operator.WHERE, condition, part, number(0.0)) for part in state)
    for axis in (within, middle, outer):
        state = Reduce("moments", axis.axes, TRUE, state).parts
    [reduce] = unsplit(Stage((Store("p1", Index(), state[0]),)), 2048).reductions
    [row] = reduce.over
    assert row.extent == 10486
    assert reduce is Reduce("moments", row.axes, TRUE, (Load("p0", row.index, TRUE, "0.0"),))


@pytest.mark.parametrize("count, kinds", [(1000, ["moments"]), (999, ["sum", "sum", "moments"])])
def test_a_chunks_two_sums_are_its_moments_only_if_they_count_every_element(count, kinds):
    def add_up(value):
        return Part(Reduce("sum", WITHIN.axes, TRUE, (value,)), 0)

    element = Load("p0", PLACE, TRUE, "0.0")
    mean = op(Operator.DIV, add_up(element), number(count))
    deviation = op(Operator.SUB, element, mean)
    state = mean, add_up(op(Operator.MUL, deviation, deviation)), number(count)
    merged = Part(Reduce("moments", CHUNK.axes, TRUE, state), 1)
    stage = unsplit(Stage((Store("p1", Index(), merged),)), 2048)
    assert [reduce.kind for reduce in stage.reductions] == kinds


def test_a_masked_load_is_its_own_padding():
    stage = unsplit_chunks("moments", ELEMENT, padded(number(0.0)), padded(number(1.0)))
    assert [extent(reduce.over) for reduce in stage.reductions] == [7995]


def test_a_statistic_of_each_chunk_is_not_taken_over_the_whole_row():
    top = Reduce("max", WITHIN.axes, TRUE, (ELEMENT,))
    stage = unsplit_chunks("sum", padded(op(Operator.SUB, ELEMENT, Part(top, 0))))
    assert [reduce.over for reduce in stage.reductions if reduce.kind == "max"] == [WITHIN.axes]


def test_code_that_spells_an_operator_is_that_operator():
    assert op("{0} + {1}", ELEMENT, ELEMENT) is op(Operator.ADD, ELEMENT, ELEMENT)
    [store] = fuse(region_of(["tmp = tmp.to(tl.float16)"])).stores
    assert (store.value.operator, store.value.dtype) == (Operator.CAST, "tl.float16")
