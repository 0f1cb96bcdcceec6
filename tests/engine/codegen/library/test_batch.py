"""What a plan for a range of rows works out at launch, and what it fixes at the largest."""

import itertools
import re
from dataclasses import replace

import pytest

from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.core.plan import Buffer, LaunchPlan, Library, Pointer, Region, View, evaluate
from kernelopt.engine.gates import static


def matmul(rows, k=64, columns=4096):
    shapes = [(rows, k), (k, columns), (rows, columns)]
    views = [View.make_contiguous(f"p{at}", "float32", shape) for at, shape in enumerate(shapes)]
    return Region(
        *("guard", "family", (rows,), ("mm",), LaunchPlan("", ())),
        buffers=tuple(
            Buffer("float32", height * width, at < 2, at == 2, at == 2)
            for at, (height, width) in enumerate(shapes)
        ),
        pointers=tuple(Pointer(at, 0, view.shape, view.stride) for at, view in enumerate(views)),
        starts=(0,),
        bytes_moved=0,
        library=Library("mm", tuple(views[:2]), views[2]),
    )


def find_plans(high, low, **sizes):
    region = replace(matmul(high, **sizes), smaller=(matmul(low, **sizes),))
    return [choice.plan for choice in find_choices(region)]


@pytest.mark.parametrize("high, is_wide", [(2**18, False), (2**19 + 1, True)])
def test_offsets_are_as_wide_as_the_top_of_the_range_needs(high, is_wide):
    for plan in find_plans(high, 8):
        stores = re.findall(r"tl\.store\(out_ptr0.*", plan.source)
        assert {"tl.int64" in store for store in stores} == {is_wide}


def test_a_descriptor_ends_with_its_buffer_at_every_size():
    described = set()
    for plan, rows in itertools.product(find_plans(100, 8, k=4096, columns=64), (8, 37, 100)):
        region = matmul(rows, k=4096, columns=64)
        static.check_plan(region, plan)
        sizes = {f"p{at}": buffer.numel for at, buffer in enumerate(region.buffers)}
        sizes |= {it.name: evaluate(it.numel, region.size_names) for it in plan.scratch}
        for argument in (a for step in plan.steps for a in step.arguments if a.rows):
            height, width = (evaluate(str(size), region.size_names) for size in argument.rows)
            assert height * width == sizes[argument.value]
            described.add(argument.value.rstrip("0123456789"))
    assert described == {"p", "scratch"}
