"""Which calls a competing replacement for a range of rows takes, and which it leaves."""

from dataclasses import replace

import pytest
import torch

from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import Library, View
from kernelopt.engine.core.types import Target
from kernelopt.engine.replacements.manifest import Entry, Launches
from kernelopt.runtime.ledger import Ledger
from kernelopt.runtime.library import Fallback
from kernelopt.runtime.sites import make_site
from kernelopt.runtime.wrapper import Wrapper

WRAPPER = """
def call(args):
    assert_size_stride(arg0_1, (s0, 8), (8, 1))
    assert_size_stride(arg1_1, (8, 4), (4, 1))
    buf0 = empty_strided_cpu((s0, 4), (4, 1), torch.float32)
    extern_kernels.mm(arg0_1, arg1_1, out=buf0)
    return (buf0, )
"""
LEFT, RIGHT, RESULT = (
    View.make_contiguous(f"p{at}", "float32", shape)
    for at, shape in enumerate([(64, 8), (8, 4), (64, 4)])
)
CALL = Library("mm", (LEFT, RIGHT), RESULT)
RANGED = Entry(
    **dict.fromkeys(("name", "description", "torch", "triton", "guard", "family"), "mm"),
    **dict.fromkeys(("gpu", "capability")),
    **dict.fromkeys(("replaces", "left_alone"), ()),
    target=Target("net", "net.py"),
    file="mm.py",
    launches=1,
    plan=Launches((), ()),
    library=CALL,
    sizes=((6, 64),),
    multiples=(2,),
    batched=(0, 2),
)
# As format 1 stated a call in a wrapper with dynamic sizes.
FOR_ONE_SIZE = replace(RANGED, sizes=(), multiples=(), batched=())


def window_of(source):
    [window] = Wrapper(source).windows(1, library_calls=1)
    return window


@pytest.fixture
def launched(tmp_path):
    """This gives the sizes that the plan gets, or None if the library gave the right result."""

    def run(left, entry=RANGED):
        window, seen = window_of(WRAPPER), []
        plan = codec.encode(entry), lambda stream, pointers, sizes: seen.append(sizes)
        right, result = left.new_ones(8, 4), left.new_zeros(len(left), 4)
        call = Fallback(window.launches[0].kernel), (left, right, result)
        make_site(Ledger(tmp_path), window, [plan])(0, call)
        assert seen or torch.equal(result, left @ right)
        return next(iter(seen), None)

    return run


def test_only_a_dynamic_first_dimension_is_a_size():
    assert window_of(WRAPPER).has_batch
    assert not window_of(WRAPPER.replace("s0", "64")).has_batch
    assert window_of(WRAPPER.replace("s0", "64*s0")).has_batch


@pytest.mark.parametrize("rows", [0, 1, 4, 6, 7, 38, 64, 66])
def test_the_runtime_and_the_engine_admit_the_same_rows(launched, rows):
    is_verified = rows in (6, 38, 64)
    assert launched(torch.ones(rows, 8)) == ([rows] if is_verified else None)
    assert RANGED.serves("mm", (rows,), CALL.with_batch(rows, (0, 2))) == is_verified


@pytest.mark.parametrize("rows", [38, 64])
def test_an_entry_without_a_range_holds_for_its_one_size(launched, rows):
    assert bool(launched(torch.ones(rows, 8), FOR_ONE_SIZE)) == (rows == 64)
    assert FOR_ONE_SIZE.serves("mm", (rows,), CALL.with_batch(rows, (0, 2))) == (rows == 64)


@pytest.mark.parametrize(
    "left",
    [
        torch.ones(38, 16)[:, :8],
        torch.ones(8, 38).T,
        torch.ones(38 * 8 + 1)[1:].view(38, 8),
        torch.ones(38, 8, dtype=torch.float64),
    ],
    ids=["padded", "transposed", "misaligned", "float64"],
)
def test_another_layout_within_the_range_is_left_to_the_library(launched, left):
    assert launched(left) is None


def test_so_is_a_call_under_another_tf32_flag(launched):
    in_tf32 = replace(RANGED, library=replace(CALL, allows_tf32=True))
    assert launched(torch.ones(38, 8), in_tf32) is None
