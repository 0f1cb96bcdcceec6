"""Each part of a fingerprint changes with the code that it stands for, and with no other."""

import runpy
import textwrap

import pytest

from kernelopt.engine.backends.handwritten.edits import guards, staleness
from kernelopt.engine.backends.handwritten.edits.fingerprints import (
    Stamp,
    arguments_hash,
    text_hash,
)
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.worker.handwritten.guards import _kernelopt_fingerprint

OPS = """\
import functools

import triton
import triton.language as tl

import package.tuning
from package import settings, tuning as options

BLOCK = 64
WARPS = {{}}
WARPS["wide"] = 8
LIMIT = 1024
VERBOSE = 0
dtype = "a global"


@triton.jit
def kernel(x, BLOCK: tl.constexpr):
    tl.store(x, tl.load(x).to(x.dtype.element_ty))


def programs(n, meta):
    return (min(n, LIMIT),)


def make_grid(n):
    return lambda meta: programs(n, meta)


def other_launcher(x):
    kernel[(1,)](x, BLOCK=16)
    return x


def launcher(x):
    print(VERBOSE)
    block, grid = 64, (1,)
{body}
    tuned = _kernelopt_is_tuned_for((block, 64), fingerprint="unverified")
    kernel[grid](x, BLOCK=128 if tuned else block)


if __name__ == "__main__":
    BLOCK = element_ty = 1
"""
PACKAGE = {
    "package/__init__.py": "from .tuning import *\n",
    "package/tuning.py": "SIZE = 32\nUNUSED = 3\n\n\ndef settings(n):\n    return SIZE\n",
}


def versions(body, old, new):
    files = {"ops.py": OPS.format(body=textwrap.indent(body, "    ")), **PACKAGE}
    assert sum(text.count(old) for text in files.values()) == 1
    return files, {path: text.replace(old, new) for path, text in files.items()}


def stamp(files):
    read = {path: text.encode() for path, text in files.items()}.get
    [guard] = guards.find("ops.py", files["ops.py"])
    return Stamp(0, text_hash(read, "ops.py", "launcher"), arguments_hash(read, guard))


@pytest.mark.parametrize(
    "body",
    [
        "grid = lambda meta: programs(4, meta)",
        "def grid(meta):\n    return (LIMIT,)",
        "grid = programs",
        "grid: object = functools.partial(programs, 4)",
        "grid = make_grid(4) if x else (1,)",
    ],
)
def test_a_grid_function_counts_with_all_that_it_uses(tmp_path, body):
    before, after = versions(body, "LIMIT = 1024", "LIMIT = 1")
    assert stamp(before) != stamp(after)
    live = set()
    for number, text in enumerate((before["ops.py"], after["ops.py"])):
        lines = (line for line in text.splitlines(keepends=True) if "package" not in line)
        (file := tmp_path / f"ops_{number}.py").write_text("".join(lines))
        scope = runpy.run_path(str(file))
        for scope["VERBOSE"] in (0, 1):
            live.add(_kernelopt_fingerprint(scope["launcher"].__code__, scope))
    assert len(live - {"unknown"}) == 2


@pytest.mark.parametrize(
    "body, old, new",
    [
        ("block = BLOCK", "BLOCK = 64", "BLOCK = 32"),
        ("n = BLOCK\ngrid = (n,)", "BLOCK = 64", "BLOCK = 32"),
        ("if LIMIT > 4:\n    block = 8", "LIMIT = 1024", "LIMIT = 1"),
        ("block = WARPS['wide']", '"] = 8', '"] = 4'),
        ("given = {}\ngiven.update(b=BLOCK)\nblock = given['b']", "BLOCK = 64", "BLOCK = 32"),
        ("block = settings(4)", "SIZE = 32", "SIZE = 16"),
        ("block = options.settings(4)", "return SIZE", "return n"),
        ("block = package.tuning.SIZE", "SIZE = 32", "SIZE = 16"),
        ("from package.tuning import SIZE\nblock = SIZE", "SIZE = 32", "SIZE = 16"),
    ],
)
def test_an_edit_is_stale_once_its_arguments_come_from_other_code(tmp_path, body, old, new):
    before, after = versions(body, old, new)
    after["ops.py"] = after["ops.py"].replace("unverified", str(stamp(before)))
    checkout = Checkout(tmp_path, {path: text.encode() for path, text in after.items()})
    [finding] = staleness.judge_by_text(checkout, "ops.py")
    assert (finding.status, finding.is_removable, finding.has_same_text) == ("stale", True, True)


@pytest.mark.parametrize(
    "body, old, new",
    [
        ("block = BLOCK", "element_ty = 1", "element_ty = 2"),
        ("block = x.dtype.itemsize", '"a global"', "None"),
        ("block = BLOCK", "VERBOSE = 0", "VERBOSE = 1"),
        ("block = options.settings(4)", "UNUSED = 3", "UNUSED = 4"),
        ("x = other_launcher(x)", "BLOCK=16", "BLOCK=16, num_warps=2"),
    ],
)
def test_code_that_a_launch_does_not_use_does_not_count(body, old, new):
    before, after = versions(body, old, new)
    assert stamp(before) == stamp(after)
