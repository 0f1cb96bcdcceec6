"""What a plan's launcher passes to its kernels on a GPU, where buffers are addresses."""

import itertools
import weakref

import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Argument, LaunchPlan, Scratch, Step
from kernelopt.runtime import plans

SCRATCH = {"float16": "n0 * 24", "int8": "cdiv(n0, 4)", "float32": "n0 + 130"}
PLAN = LaunchPlan(
    "kernel = None",
    (
        Step(
            "kernel",
            (
                Argument("tiles", "tensordesc<bf16[16, 32]>", "p0", rows=("n0", 8)),
                Argument("halves", "tensordesc<fp16[8, 16]>", "scratch0", rows=("n0", 24)),
                Argument("flags", "*i8", "scratch1"),
                Argument("sums", "*fp32", "scratch2"),
            ),
            {},
            ("2 * multiprocessors", "1", "1"),
            {},
        ),
    ),
    tuple(Scratch(f"scratch{at}", *each) for at, each in enumerate(SCRATCH.items())),
)


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """This launches the plan as on a GPU, and gives the kernel's arguments and the allocations."""
    passed, allocated = [], []

    def allocate(shape, stride, dtype):
        allocated.append(torch.empty_strided(shape, stride, dtype=dtype))
        return allocated[-1]

    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", allocate)
    monkeypatch.setattr(plans, "_load_step", lambda *_: lambda *given: passed.append(given))
    monkeypatch.setattr(plans, "count_multiprocessors", lambda device: 132)
    (path := tmp_path / "kernels.py").write_text(PLAN.source)
    loaded = plans.load_plan(codec.encode(PLAN), path, torch.device("cuda", 0))

    def run(matrix):
        loaded(0, [matrix], [len(matrix)])
        return passed.pop(), allocated

    return run


@pytest.mark.parametrize("rows", [1, 37, 4096])
def test_scratch_buffers_are_aligned_and_apart_in_one_allocation(launch, rows):
    (programs, *_, halves, flags, sums), [arena] = launch(torch.empty(rows, 8).bfloat16())
    starts = [at - arena.data_ptr() for at in (halves.base.data_ptr(), flags, sums)]
    rooms = [end - start for start, end in itertools.pairwise([*starts, arena.nbytes])]
    needed = [rows * 48, plans.cdiv(rows, 4), (rows + 130) * 4]
    assert all(0 <= room - size < 512 for room, size in zip(rooms, needed, strict=True))
    assert [start % 512 for start in starts] == [0, 0, 0] and programs == 264


def test_a_descriptor_follows_its_tensor_and_keeps_none_alive(launch):
    whole = torch.empty(40, 8, dtype=torch.bfloat16)
    for matrix in (whole, whole[:7], whole[1:8], whole):
        tiles = launch(matrix)[0][4]
        expected = TensorDescriptor.from_tensor(matrix, [16, 32])
        assert (tiles.base.data_ptr(), tiles.base.dtype) == (matrix.data_ptr(), matrix.dtype)
        assert (tiles.shape, tiles.strides) == ([*expected.shape], [*expected.strides])
        assert tiles.block_shape == expected.block_shape
    reference = weakref.ref(whole)
    del whole, matrix, expected
    assert reference() is None
