"""The files of every kind of kernel: their length, their sharing, the linters, and reading back."""

import ast
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelopt.engine.backends.inductor import patch, plan_text
from kernelopt.engine.backends.inductor.proposers.horizontal_fusion import fuse_horizontally
from kernelopt.engine.backends.inductor.site import RegionSite
from kernelopt.engine.codegen.library.rules import find_choices
from kernelopt.engine.codegen.schedules import find_schedules
from kernelopt.engine.codegen.tidy import tidy_compiled
from kernelopt.engine.core.plan import Buffer, LaunchPlan, Library, Pointer, Region, View
from kernelopt.engine.gates import allowlist, static
from kernelopt.engine.gates.verdicts import Refusal
from kernelopt.engine.replacements import format_1, kernels
from kernelopt.engine.replacements.formatting import dump_code
from kernelopt.engine.store.checkout import Checkout
from tests.engine.codegen.support import make_row_sum, region_of
from tests.support.folders import NET, capture, commit, winner
from tests.support.local_repo import FACTORY

RELEASED = Path(__file__).parents[2] / "released/finished-run/patch/kernelopt_replacements"
DRAFT = f'''
@triton.jit
def add_rows(source, target, l: tl.constexpr):
    """{"It goes on and on. " * 9}"""
    unused = tl.arange(0, 8)
    also_unused = unused + 1  # its comment goes too
    O = tl.arange(0, l)
    total = tl.zeros([l], tl.float32)
    for turn in range(2):  # {"a long comment " * 9}
        total += tl.load(source + O, O < 4096, 0.0, eviction_policy='evict_first').to(tl.float32) ** 2
    tl.store(target + O, total)

def launch(p0, p1):
    add_rows[(1,)](p0, p1, l=4096)
'''  # noqa: E501


def call_of(function, *shapes, dtype="float32", **keywords):
    """Return a region that is one library call, whose result has the last shape."""
    views = [View.make_contiguous(f"p{at}", dtype, shape) for at, shape in enumerate(shapes)]
    *operands, result = views
    written = [view is result for view in views]
    return Region(
        *("call", "call", (), (function,), LaunchPlan("", ())),
        buffers=tuple(Buffer(dtype, 2**24, not it, it, it) for it in written),
        pointers=tuple(Pointer(at, 0, view.shape, view.stride) for at, view in enumerate(views)),
        starts=(0,),
        bytes_moved=0,
        library=Library(function, tuple(operands), result, keywords=keywords),
    )


def matmul(rows=4096, depth=4096, columns=4096):
    return call_of("mm", (rows, depth), (depth, columns), (rows, columns))


def through_tma(region):
    return next(each.plan for each in find_choices(region) if each.config.get("use_tma"))


def convolution(side, inputs=16):
    settings = {"stride": [1], "padding": [1], "dilation": [1], "transposed": False, "groups": 1}
    shapes = (8, inputs, side, side), (64, inputs, 3, 3), (8, 64, side, side)
    return call_of("convolution", *shapes, dtype="bfloat16", **settings)


@pytest.fixture(scope="module")
def plans():
    """Each kind of kernel that can ship, with its region."""
    calls = [matmul(), matmul(64, 65536, 64), matmul(depth=16), convolution(20)]
    found = [(r, c.plan) for r in calls for c in {c.method: c for c in find_choices(r)}.values()]
    found.append((matmul(), through_tma(matmul())))
    pointwise, row_sum = region_of(["unused = tmp * 2", "tmp = tl_math.abs(tmp)"]), make_row_sum()
    found += [(r, s.plans[0]) for r in (pointwise, row_sum) for s in find_schedules(r)]
    found += [(r, tidy_compiled(r.baseline)) for r in (pointwise, row_sum)]
    found.append((pointwise, plan_text.read(pointwise, DRAFT)))
    three = region_of([], [], ["tmp = -tmp"])
    apart = replace(three, baseline=replace(three.baseline, steps=three.baseline.steps[::2]))
    return [*found, (apart, fuse_horizontally(apart))]


def read_back(stored, files=None):
    entry = SimpleNamespace(file=stored.file, plan=stored.launches)
    return kernels.read_plan(entry, (files or stored.files).get)


def list_functions(source):
    functions = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
    return sorted(map(dump_code, functions))


def test_every_kind_passes_common_linters_at_their_defaults(plans, tmp_path):
    files = {path: text for _, plan in plans for path, text in kernels.store(plan).files.items()}
    assert not any(b"noqa" in text or b"fmt:" in text for text in files.values())
    assert all(ast.get_docstring(ast.parse(text)) for text in files.values())
    [released] = format_1.parse((RELEASED / "manifest.json").read_bytes(), "")
    old = kernels.read_plan(released, lambda path: (RELEASED / path).read_bytes())
    # Only other code would satisfy the linter, or have black and ruff wrap it alike.
    chain = "tl.sum(tl.where(xmask & xmask, xindex * 2, xindex * 3 + xoffset), 1)[:, None]"
    added = (
        f"    unused = {chain}.to(tl.float32) / {chain}.to(tl.int64).to(tl.float32)\n    tl.store"
    )
    stored = kernels.store(replace(old, source=old.source.replace("    tl.store", added)))
    assert b"fmt: skip" in stored.files[stored.file]
    commit(tmp_path, files | stored.files)
    for command in (
        "black --diff --check --fast --workers 1",
        "isort --diff --check",
        "ruff format --diff --no-cache",
        "ruff check --select E,F,I,B,UP --no-cache",
    ):
        run = [sys.executable, "-m", *command.split(), "kernels"]
        done = subprocess.run(run, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_files_hold_the_code_that_was_judged_and_give_the_same_files_again(plans):
    for region, plan in plans:
        again = read_back(stored := kernels.store(plan))
        static.check_plan(region, again)
        assert list_functions(again.source) == list_functions(plan.source)
        assert kernels.store(again) == stored


def test_a_large_fp32_matmuls_follow_up_shows_at_most_250_lines(tmp_path):
    commit(tmp_path, {"net.py": FACTORY.encode()})
    won, region = winner("a"), matmul()
    candidate = replace(won.candidate, plan=through_tma(region))
    won = replace(won, site=RegionSite(region, capture()), candidate=candidate)
    changes = patch.build(Checkout(tmp_path), NET, capture(), [won])
    shown = (
        text for path, text in changes.items() if not {"runtime", "targets"} & {*Path(path).parts}
    )
    assert sum(text.count(b"\n") for text in shown) - FACTORY.count("\n") <= 250


def test_other_sizes_share_every_file_and_other_kernels_share_their_templates():
    def store(region):
        return kernels.store(find_choices(region)[0].plan)

    for one, other in ((matmul(2048, 512), matmul(8192, 1024, 2048)), map(convolution, (20, 24))):
        assert store(one).files == store(other).files
        assert store(one).launches != store(other).launches
    small, large = store(convolution(20)), store(convolution(64))
    assert small.files.keys() ^ large.files.keys() == {small.file, large.file}


@pytest.mark.parametrize(
    "added",
    [
        "import os\n",
        "__all__ = [print()]\n",
        "if True:\n    from .. import runtime\n",
        "@triton.jit\ndef tile_of(number):\n    return 0\n",
        "def (\n",
    ],
)
def test_gate_1_sees_what_was_added_to_a_templates_file(added):
    stored = kernels.store(through_tma(matmul()))
    [path] = (path for path in stored.files if "split_rows" in path)
    plan = read_back(stored, stored.files | {path: stored.files[path] + added.encode()})
    with pytest.raises(Refusal):
        allowlist.check_generated(allowlist.parse(plan.source))


def test_a_plan_with_a_missing_template_is_not_read():
    stored = kernels.store(through_tma(matmul()))
    kept = {path: text for path, text in stored.files.items() if "split_rows" not in path}
    assert read_back(stored, kept) is None
