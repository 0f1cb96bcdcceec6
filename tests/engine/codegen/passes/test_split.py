"""What is done once a row moves to the launch that merges, unless that changes what is read."""

import itertools

import pytest

from kernelopt.engine.codegen.ir import Axis, Stage, Store
from kernelopt.engine.codegen.ir.operators import Operator
from kernelopt.engine.codegen.ir.values import TRUE, Load, Part, Reduce, op
from kernelopt.engine.codegen.passes import rewrites
from kernelopt.engine.codegen.passes.split import split_reductions

CHANNEL, PIXEL = Axis("channel", 8), Axis("pixel", 100)
PLACE = CHANNEL.index + PIXEL.index * 8
ELEMENT = Load("x", PLACE, TRUE, "0.0")
TOTAL = Part(Reduce("sum", PIXEL.axes, TRUE, (ELEMENT,)), 0)
RUNNING = Load("running", CHANNEL.index, TRUE, "0.0")


def split(scale):
    update = Store("running", CHANNEL.index, op(Operator.ADD, RUNNING, TOTAL))
    stage = Stage((update, Store("y", PLACE, op(Operator.MUL, ELEMENT, scale))))
    (chunk, within), numbers = rewrites.make_chunks(PIXEL, 32), itertools.count()
    position, order = chunk.index * 32 + within.index, [chunk, CHANNEL]
    return split_reductions(stage, PIXEL, position, order, lambda *_: f"scratch{next(numbers)}")


@pytest.mark.parametrize("other, launch", [(TOTAL, 1), (RUNNING, 2)])
def test_a_statistic_is_updated_early_only_if_nothing_later_reads_its_old_value(other, launch):
    stages = split(op(Operator.MUL, TOTAL, op("tl.abs({0})", other)))
    assert "running" in (store.pointer for store in stages[launch].stores)


def test_the_last_launch_only_loads_what_follows_from_the_totals():
    *_, last = split(op(Operator.RSQRT, op(Operator.MUL, TOTAL, TOTAL)))
    [store] = last.stores
    assert store.value is op(Operator.MUL, ELEMENT, Load("scratch1", CHANNEL.index, TRUE, "0.0"))
