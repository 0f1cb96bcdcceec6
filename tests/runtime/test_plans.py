"""What a plan's launcher passes to its kernels on a GPU, where buffers are addresses."""

import collections
import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch

from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Argument, LaunchPlan, Scratch, Step
from kernelopt.runtime import descriptors, plans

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
    starts = [at - arena.data_ptr() for at in (halves[0], flags, sums)]
    rooms = [end - start for start, end in itertools.pairwise([*starts, arena.nbytes])]
    needed = [rows * 48, plans.cdiv(rows, 4), (rows + 130) * 4]
    assert all(0 <= room - size < 512 for room, size in zip(rooms, needed, strict=True))
    assert [start % 512 for start in starts] == [0, 0, 0] and programs == 264


def test_a_matrix_is_encoded_once_for_each_address_and_size(launch, monkeypatch):
    encoded, passed = [], []

    def encode(descriptor, layout):
        encoded.append(descriptor)
        return [len(encoded), *descriptor.shape, *descriptor.strides]

    monkeypatch.setattr(descriptors, "make_tensordesc_arg", encode)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    metadata = collections.namedtuple("Metadata", "tensordesc_meta")([{"swizzle": 3}] * 2)
    compiled = SimpleNamespace(metadata=metadata, packed_metadata=(), function=None)
    compiled.run = lambda *given: passed.append(given[9:14])
    run = descriptors.load(compiled, codec.encode(PLAN.steps[0]), torch.device("cuda", 0))

    whole = torch.empty(40, 8, dtype=torch.bfloat16)
    matrices = [whole, whole[:7], whole[1:8], whole]
    for matrix in matrices:
        run(*launch(matrix)[0])
    own = [it for it in encoded if it.block_shape == [16, 32]]
    assert [(it.base.data_ptr(), it.base.dtype, it.shape) for it in own] == [
        (matrix.data_ptr(), matrix.dtype, [*matrix.shape]) for matrix in matrices[:3]
    ]
    assert passed[3] == passed[0] == (1, 40, 8, 8, 1) and len(set(passed)) == 3
    assert len(compiled.src.signature) == 2 * 5 + 2
