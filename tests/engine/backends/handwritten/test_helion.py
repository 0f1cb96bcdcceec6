"""Helion kernels through recording, search, pins and gates, with real workers."""

import ast
import difflib
import json
import shutil
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest

from kernelopt.engine import config
from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.backends.handwritten.edits.fingerprints import Stamper
from kernelopt.engine.backends.handwritten.helion import pins, search
from kernelopt.engine.backends.handwritten.rows import search as ranges
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.edit_protocol import ListLaunches
from kernelopt.engine.core.helion_protocol import Ranked, Suggest
from kernelopt.engine.core.protocol import ImportContext
from kernelopt.engine.core.recording import Case, Edit, RowRange
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.tuning_cache import CachedWinner, CacheKey
from tests.support.kernels import Recorded, examine, screen

pytestmark = pytest.mark.xdist_group("helion")

ZOO = Path(__file__).with_name("helion_zoo")
COMMAND = "python run.py"
TELLING = (ZOO / "telling.py").read_text()


def pin(length, block, **guard):
    arguments = f"(float32[{length}][1], 1)"
    config = {"block_sizes": [block]}
    versions = metadata.version("helion"), metadata.version("triton")
    return replace(pins.Pin("block_size", arguments, None, *versions, config), **guard)


class Zoo(Recorded):
    def __init__(self, workspace, commands):
        super().__init__(workspace, commands)
        self.root = workspace.root
        self.targets = {t.symbol: t for t in commands.expand([config.command_target(COMMAND)])}
        self.calls = commands.recording(COMMAND).calls

    def cases(self, kernel):
        return [Case(c, c.launches[0]) for c in self.calls if c.launches[0].kernel == kernel]

    def case(self, kernel):
        return self.cases(kernel)[0]


@pytest.fixture(scope="module")
def zoo(no_gpu, tmp_path_factory):
    root = shutil.copytree(ZOO, tmp_path_factory.mktemp("helion") / "zoo").resolve()
    pinned = [pin(64, 32), pin(40, 8, gpu="NVIDIA H200"), pin(24, 8, version="0.1")]
    both = "(float32[64][1], float32[64][1])"
    pinned += [
        pin(20, 8, triton_version="0.1"),
        pin(64, 32, name="block_size_into", arguments=both),
    ]
    clock = Clock(900, lambda _: None)
    with open_workspace(root, Host(), clock) as workspace, Commands(workspace) as commands:
        stamper = Stamper(commands.pool.runner, Checkout(root), "telling.py", ImportContext())
        text = stamper.stamp(TELLING, pins.apply(TELLING, pinned))
        (root / "pinned.py").write_text(text)
        (root / "changed.py").write_text(text.replace("x[tile] + tile", "2 * x[tile] + tile"))
        (root / "moved.py").write_text(text.replace("import torch\n", "import torch\n# é\n", 1))
        yield Zoo(workspace, commands)


@pytest.mark.slow
def test_a_remembered_config_is_fitted_pinned_and_passes_gates_1_to_3(zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELOPT_MEMORY", str(tmp_path))
    topic = CacheKey("helion", search.details_of(zoo.case("rms_norm")).family, None)
    of_a_larger_kernel = {"block_sizes": [512], "reduction_loops": [32], "num_warps": 2}
    zoo.workspace.tuning_cache.add_winner(
        topic, CachedWinner("larger", of_a_larger_kernel, "configs", "")
    )

    result = zoo.optimize(zoo.targets["rms_norm"])

    assert (result.kind, result.outcome, len(result.regions)) == ("helion", "unmeasured", 1)
    assert "block_sizes=[16], num_warps=2, reduction_loops=[32]" in result.reason
    assert [gate.status for gate in result.gates] == ["passed"] * 3 + ["not-run"]
    assert "every edit took effect" in result.gates[2].reason


@pytest.mark.slow
def test_a_config_that_changes_the_result_is_refused_against_float64(zoo):
    site = zoo.site(zoo.case("sum_of_exponentials"))
    edit = Edit("test", "", {"block_sizes": [8, 32]})
    assert screen(site, edit).verdict is None
    verdict = examine(site, edit).verdict
    assert verdict.rule == "non-finite" and "float64" in verdict.reason


@pytest.mark.slow
def test_a_pin_leaves_every_other_call_as_it_was(zoo):
    seen = json.loads(next(zoo.workspace.scratch.rglob("seen.json")).read_text())
    pinned = {name for name, block in seen.items() if block == 32}
    assert pinned == {"pinned", "pinned, again", "pinned, by keyword", "pinned, and moved down"}
    assert {seen[name] for name in seen.keys() - pinned} == {16}


@pytest.mark.slow
def test_errors_are_measured_against_the_kernel_without_its_pins(zoo):
    case = next(c for c in zoo.cases("block_size") if search.details_of(c).is_pinned)
    # The result tells the block size, so only the author's own is as good as the author's.
    site, edit = zoo.site(case), Edit("test", "", {"block_sizes": [32], "num_warps": 2})
    assert not examine(site, edit).verdict.passed
    assert examine(site, Edit("test", "", {"block_sizes": [16], "num_warps": 2})).verdict.passed


@pytest.mark.slow
def test_a_pin_tells_calls_in_place_from_others(zoo):
    seen = json.loads(next(zoo.workspace.scratch.rglob("overlap.json")).read_text())
    assert seen == {"apart": 32, "in place": 16, "shifted": 16, "apart, again": 32}
    overlaps = {search.details_of(case).overlap for case in zoo.cases("block_size_into")}
    assert overlaps == {(), ((0, 1, 0),), ((0, 1, 16),)}


@pytest.mark.slow
def test_helions_tuner_goes_on_from_the_fastest_configs(zoo):
    site = zoo.site(zoo.case("sum_of_exponentials"))
    ranked = [Ranked({"block_sizes": [1, 16], "num_warps": 1}, 1.0)]
    ranked += [Ranked({"block_sizes": [8, 64], "num_warps": w}, 2.0 + w) for w in (2, 4, 8, 16)]
    taken = [each.config for each in ranked]
    request = Suggest(site.replay(site.baseline), 4, (), (*ranked,), (*taken,))
    found = site.context.pool.runner.ask(request)
    assert len(found) == 4 and all(each.config not in taken for each in found)
    assert found[0].config == {"block_sizes": [2, 16], "num_warps": 1} and found[0].jobs


@pytest.mark.slow
def test_the_time_that_a_kernel_spent_tuning_itself_is_told(zoo):
    case = zoo.case("rms_norm")
    launch = replace(case.launch, details=case.launch.details | {"tuning_s": 101.0})
    site = zoo.site(replace(case, launch=launch))
    assert "101.0 s tuning itself" in site.notes[0]


@pytest.mark.slow
def test_a_call_that_no_pin_can_tell_apart_is_skipped(zoo):
    result = zoo.optimize(zoo.targets["apply"])
    assert result.outcome == "skipped" and "a pin takes only" in result.reason


@pytest.mark.parametrize(
    "source",
    [
        TELLING,
        TELLING.replace("\n", "\r\n"),
        "from helion import kernel\nif True:\n\t# why\n\t@kernel\n\tdef block_size(): ...  # how\n",
    ],
)
def test_a_pin_only_adds_lines_and_replaces_its_own_kind(source):
    once = pins.apply(source, [pin(64, 32), pin(8, 4)])
    lines = difflib.ndiff(source.splitlines(keepends=True), once.splitlines(keepends=True))
    assert not [line for line in lines if line.startswith("-")]
    assert once.count("\r\n") in (0, once.count("\n"))
    compile(once, "pinned.py", "exec")
    assert pins.apply(once, [pin(64, 2)]) == once.replace("block_sizes=[32]", "block_sizes=[2]")


@pytest.mark.parametrize("order", [("upper", "lower"), ("lower", "upper")])
def test_the_kernels_of_one_file_can_be_pinned_one_after_another(order):
    source = "def upper(): ...\n\n\ndef lower(): ...\n"
    for name in order:
        source = pins.apply(source, [pin(64, 32, name=name)])
    defined = [node.name for node in ast.parse(source).body if hasattr(node, "name")]
    assert defined[-3:] == ["_kernelopt_pin", "upper", "lower"] and len({*defined}) == len(defined)


def test_a_pin_with_a_range_replaces_those_that_it_takes_in():
    def ranged(low, high):
        return pin(64, 32, rows=RowRange(low, high, {"arguments": "(float32[rows][1], 1)"}))

    earlier = pins.apply(TELLING, [pin(64, 8)])
    narrow = pins.apply(earlier, [ranged(32, 64)])
    assert narrow == pins.apply(TELLING, [ranged(32, 64)])
    assert pins.apply(narrow, [ranged(16, 128)]) == pins.apply(TELLING, [ranged(16, 128)])
    assert pins.apply(narrow, [ranged(65, 128)]).count("@_kernelopt_pin") == 2


def test_of_two_definitions_neither_is_pinned():
    source = "if a:\n    def k(): ...\nelse:\n    def k(): ...\n"
    assert not pins.can_pin(source, "k")
    assert pins.can_pin(source + "k = helion.kernel(k)", "k")


@pytest.mark.slow
def test_a_pin_gets_a_range_of_rows_only_if_one_kernel_serves_them_all(zoo, monkeypatch):
    monkeypatch.setattr(ranges, "time_resized", lambda _, replay: replay.resizing.rows >= 16)
    static = zoo.site(zoo.case("rms_norm"))
    assert not ranges.widen(static, Edit("test", "", {"block_sizes": [8]}), []).edit.rows
    case = next(c for c in zoo.cases("block_size_into") if not search.details_of(c).overlap)
    site = zoo.site(case, TELLING)
    edit = Edit("test", "", {"block_sizes": [16], "num_warps": 2})

    widened = ranges.widen(site, edit, [])

    assert (widened.edit.rows.low, widened.edit.rows.high) == (16, 256)
    for rows, applies in {15: False, 16: True, 77: True, 257: False}.items():
        replay = replace(site.replay(widened.edit), resizing=replace(widened.ragged, rows=rows))
        assert site.took_effect(edit, site.context.pool.runner.ask(ListLaunches(replay))) == applies
