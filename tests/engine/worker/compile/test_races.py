import pytest
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from kernelopt.engine.worker.compile import races


def total(x, out, CASE: tl.constexpr):
    row, part = tl.program_id(0), tl.program_id(1)
    sums = tl.zeros([32], tl.float32)
    for turn in range(9):
        sums += tl.load(x + (row * 4 + part) * 288 + turn * 32 + tl.arange(0, 32))
    if CASE == "shared":
        tl.store(out + row, tl.sum(sums))
    elif CASE == "its own":
        tl.store(out + row * 4 + part, tl.sum(sums))
    elif CASE == "masked":
        tl.store(out + row, tl.sum(sums), part == 0)
    elif CASE == "the same value":
        tl.store(out + row, tl.load(x + row))
    elif CASE == "the last to arrive":
        if tl.atomic_add(x + row, 1.0) == 3.0:
            tl.store(out + row, tl.sum(sums))
    else:
        if part > 0:
            return
        tl.store(out + row, tl.sum(sums))


@pytest.mark.parametrize(
    "case", ["shared", "its own", "masked", "the same value", "the last to arrive", "returns"]
)
def test_only_different_values_in_one_place_collide(case):
    signature = {"x": "*fp32", "out": "*fp32", "CASE": "constexpr"}
    source = triton.compiler.ASTSource(triton.JITFunction(total), signature, {"CASE": case})
    ir = triton.compile(source, GPUTarget("cuda", 90, 32)).asm["ttir"]
    assert races.colliding_axes(ir) == ((1,) if case == "shared" else ())
