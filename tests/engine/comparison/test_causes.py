"""From two profiles and a diff to causes at their lines."""

from dataclasses import replace

import pytest

from kernelopt.engine.comparison.causes import Difference
from kernelopt.engine.comparison.changes import Changes
from kernelopt.engine.core.comparison import BaseComparison
from kernelopt.engine.core.comparison_protocol import CompileEvent, Work
from kernelopt.engine.store.checkout import Checkout

SOURCE = """\
RATIO = 4

class Block:
    def __init__(self, width):
        hidden = RATIO * width
        self.up = Linear(width, hidden)
        self.name = "block"

    def forward(self, x):
        mask = None
        x = x * 2
        y = attend(x, mask)
        return self.up(y)
"""
SCALE = Work("scale", "kernel", ("m.py:11",), "", "bfloat16", 100, 1.0)
ATTEND = Work("attend", "attention", ("m.py:12",), "_flash_attention", "bfloat16", 100, 2.0)
MATMUL = Work("mm", "matmul", ("m.py:13",), "mm", "bfloat16", 100, 3.0)
BASE = (SCALE, ATTEND, MATMUL)


@pytest.fixture
def change(tmp_path):
    def change(old, new):
        (tmp_path / "m.py").write_text(SOURCE)
        base = Checkout(tmp_path.resolve())
        return Changes(base, base.patched({"m.py": SOURCE.replace(old, new).encode()}))

    return change


def explain(changes, head, *, base=BASE, idle_ms=0.0, old_events=(), events=()):
    before, after = (sum(work.ms for work in side) for side in (base, head))
    verdict = "slower" if after + idle_ms > before else "faster"
    measured = BaseComparison(verdict, base_ms=before, head_ms=after + idle_ms)
    causes = Difference(base, head, changes, "m.py:1").explain(measured, old_events, events)
    return [(cause.source, cause.kind, round(cause.share, 2)) for cause in causes]


def other(work, **fields):
    return replace(work, digest=f"other {work.digest}", **{"ms": 2 * work.ms, **fields})


@pytest.mark.parametrize(
    ("old", "new", "line", "blamed"),
    [
        ("x * 2", "x.float()", 13, 11),
        ("mask = None", "mask = ones()", 12, 10),
        ("RATIO * width", "RATIO * width + 1", 13, 5),
        ("RATIO = 4", "RATIO = 5", 13, 1),
        ("        y = attend", "        with slowly():\n            y = attend", 13, 12),
        ("        x = x * 2\n", "", 12, 11),
        ("x * 2", "x * 3", 9, 11),  # a function's first line stands for all of it
        ('"block"', '"other"', 13, 13),
        ("mask = None", "mask = ones()", 11, 11),
        ("        mask = None", "        # none\n        mask = None", 13, 13),
    ],
)
def test_the_blame_goes_to_the_changed_line_that_the_work_depends_on(
    change, old, new, line, blamed
):
    assert change(old, new).blame((f"m.py:{line}",)) == f"m.py:{blamed}"


def test_a_long_generated_expression_is_traced_back(tmp_path):
    source = SOURCE.replace("attend(x, mask)", f"({' + '.join('x' * 400)}).abs()")
    (tmp_path / "m.py").write_text(source)
    base = Checkout(tmp_path.resolve())
    changes = Changes(base, base.patched({"m.py": source.replace("x * 2", "x * 3").encode()}))

    assert changes.blame(("m.py:12",)) == "m.py:11"


def test_places_that_a_worker_made_up_do_no_harm(change):
    stack = ("../../etc/passwd:1", "m.py:x", "m.py:999", "\0:1", "")
    changes = change("x * 2", "x * (")

    assert changes.blame(changes.move(stack)) == stack[0]
    assert [changes.name_function(source) for source in stack] == [""] * 5


@pytest.mark.parametrize(
    ("head", "kind"),
    [
        ((SCALE, ATTEND, other(MATMUL, dtype="float32")), "wider-dtype"),
        ((SCALE, other(ATTEND, name="_efficient_attention"), MATMUL), "attention"),
        ((SCALE, other(ATTEND, kind="matmul", dtype="float32"), MATMUL), "attention"),
        ((SCALE, ATTEND, other(MATMUL, kind="unaligned-matmul")), "unaligned-matmul"),
        ((*BASE, other(SCALE, kind="copy")), "copy"),
        ((*BASE, MATMUL), "more-work"),
        ((SCALE, ATTEND), "less-work"),
    ],
)
def test_the_work_that_differs_names_the_kind(change, head, kind):
    assert explain(change("x * 2", "f(x)"), head) == [("m.py:11", kind, 1.0)]


def test_a_replacement_that_stopped_applying_is_a_cause(change):
    base = (other(SCALE, kind="replacement", ms=0.5), ATTEND, MATMUL)

    assert explain(change("x * 2", "x * 3"), BASE, base=base) == [("m.py:11", "replacement", 1.0)]


def test_each_cause_has_its_share(change):
    head = (other(SCALE), ATTEND, other(MATMUL))

    found = explain(change('"block"', '"other"'), head)

    assert found == [("m.py:13", "more-work", 0.75), ("m.py:11", "more-work", 0.25)]


def test_work_that_only_went_to_the_next_line_of_a_split_statement_is_no_cause(change):
    changes = change("return self.up(y)", "z = self.up(y.clone())\n        return z.relu()")
    relu = Work("relu", "kernel", ("m.py:13",), ms=4.0)
    copy = Work("clone", "copy", ("m.py:13",), ms=1.0)
    head = (*BASE, copy, other(relu, stack=("m.py:14",), ms=4.0))

    assert explain(changes, head, base=(*BASE, relu)) == [("m.py:13", "copy", 1.0)]


def test_a_new_break_gets_the_lost_fusions_and_the_idle_time_and_an_old_one_nothing(change):
    old, new = (CompileEvent("graph-break", (f"m.py:{line}",), "") for line in (12, 10))
    changes, head = change("mask = None", "mask = print()"), (other(SCALE), ATTEND, MATMUL)
    events = {"old_events": [old], "events": [old, new, new]}
    sync = Work("item", "sync", new.stack)

    assert explain(changes, head, idle_ms=2.0, **events) == [("m.py:10", "graph-break", 1.0)]
    assert explain(changes, (*head, sync), **events) == [("m.py:10", "host-sync", 1.0)]


def test_lines_that_only_moved_make_no_difference(change):
    changes = change("class Block", "import os\nclass Block")
    head = [replace(work, stack=changes.move(work.stack)) for work in BASE]

    difference = Difference(BASE, head, changes, "m.py:1")

    assert difference.is_empty
    first = difference.list_lines()[0]
    assert (first.source, first.function, first.base_ms) == ("m.py:14", "Block.forward", 3.0)
