"""Recording a pytest selection, and edits of what it launched, with real workers."""

import ast
import difflib
from dataclasses import replace
from pathlib import Path

import pytest

from kernelopt.engine import config, report
from kernelopt.engine.backends.handwritten.commands import Commands
from kernelopt.engine.backends.handwritten.triton import propose
from kernelopt.engine.backends.handwritten.triton.site import TritonSite
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.edit_protocol import ListLaunches, Reproduce
from kernelopt.engine.core.recording import Case, Edit
from kernelopt.engine.core.types import Host, Result
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.store.checkout import Checkout
from tests.support.kernels import Recorded, examine, screen, tuner_of

pytestmark = pytest.mark.xdist_group("recorded")

ZOO = Path(__file__).resolve().with_name("zoo")
SOURCE = (ZOO / "kernels.py").read_text()
COMMAND = (
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "
    "pytest -q --noconftest -c /dev/null --rootdir . --assert plain check_kernels.py"
)


class Zoo(Recorded):
    def __init__(self, workspace, commands):
        super().__init__(workspace, commands)
        self.targets = commands.expand([config.command_target(COMMAND)])
        self.calls = commands.recording(COMMAND).calls
        self.ask = commands.pool.runner.ask

    def cases(self, kernel):
        launches = ((call, launch) for call in self.calls for launch in call.launches)
        return [Case(call, launch) for call, launch in launches if launch.kernel == kernel]

    def first_site(self, kernel):
        return self.site(self.cases(kernel)[0])


def rendered(site, edits, source=SOURCE, **environment):
    text = site.render(source, edits, replace(site.context.environment, **environment))
    patched = Checkout(ZOO).patched({site.case.call.path: source.encode()})
    return TritonSite(site.case, site.context, patched).stamp(text, Checkout(ZOO))


@pytest.fixture(scope="module")
def zoo(no_gpu):
    clock = Clock(900, lambda _: None)
    with open_workspace(ZOO, Host(), clock) as workspace, Commands(workspace) as commands:
        yield Zoo(workspace, commands)


def verdict(site, edit):
    return screen(site, edit).verdict or examine(site, edit).verdict


def with_body(site, old, new, **settings):
    body = site.body
    assert old in body
    return Edit("test", new, settings, body=body.replace(old, new))


def test_each_distinct_shape_is_kept_once_backward_included(zoo):
    assert sorted((call.function, call.arguments) for call in zoo.calls) == [
        ("Square.backward", "float32[2, 600], float32[2, 600]"),
        ("note", "float32[4]"),
        ("row_sums", "float32[1, 130]"),
        ("scale_", "float32[128]"),
        ("softmax", "float32[130, 2]"),
        ("softmax", "float32[20, 2]"),
    ]
    assert {path.name for path in ZOO.iterdir()} == {"kernels.py", "check_kernels.py"}


@pytest.mark.parametrize("kernel", ["softmax_kernel", "scale_kernel", "square_kernel"])
def test_a_replay_reproduces_the_recording(zoo, kernel):
    site = zoo.first_site(kernel)
    assert zoo.ask(Reproduce(site.replay(Edit("test", "")))) is None


def test_a_block_that_must_cover_the_row_is_never_shrunk(zoo):
    site = zoo.first_site("softmax_kernel")
    proposed = [
        edit for each in propose.PROPOSERS for batch in each(tuner_of(site)) for edit in batch
    ]
    assert proposed and all(edit.settings.keys() == {"num_warps"} for edit in proposed)
    assert verdict(site, Edit("test", "half the block", {"BLOCK": 128})).rule == "block"
    # With a body of its own it gets past the analysis, and the dropped columns show.
    assert verdict(site, with_body(site, "e = ", "e = 1 * ", BLOCK=64)).rule == "screen"


def test_a_block_that_a_loop_steps_by_is_searched_and_judged_against_float64(zoo):
    site = zoo.first_site("sum_kernel")
    [batch] = propose.launch_settings(tuner_of(site))
    assert {16, 32, 128, 256} <= {edit.settings.get("BLOCK") for edit in batch}
    passed = verdict(zoo.first_site("sum_kernel"), Edit("test", "", {"BLOCK": 256, "num_warps": 2}))
    assert passed.passed and "as close to float64" in passed.reason, passed.reason


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("e / tl.sum(e)", "e * (1 / tl.sum(e))", None),
        ("x - tl.max(x)", "x", "non-finite"),
        ("e / tl.sum(e)", "e.to(tl.float16) / tl.sum(e)", "precision"),
        ("e / tl.sum(e)", "e / torch.sum(e)", "allowlist"),
        ("BLOCK: tl.constexpr", "BLOCK: tl.constexpr = print()", "contract"),
        ("tl.load(x_ptr", "tl.load(tl.multiple_of(x_ptr, 16)", "contract"),
    ],
)
def test_a_new_body_meets_the_same_gates(zoo, old, new, rule):
    site = zoo.first_site("softmax_kernel")
    assert verdict(site, with_body(site, old, new)).rule == rule


def test_an_edit_adds_a_guard_and_changes_one_line(zoo):
    site = zoo.first_site("softmax_kernel")
    lines = site.rendered(Edit("test", "", {"num_warps": 1})).splitlines()
    changes = [line for line in difflib.ndiff(SOURCE.splitlines(), lines) if line[0] in "+-"]
    assert [line for line in changes if line[0] == "-"] == ["-         **options,  # kept"]
    assert changes[-1] == '+         **({**options, "num_warps": 1} if tuned else options),  # kept'


def test_an_edit_acts_only_on_the_shape_and_card_that_were_verified(zoo):
    site, edit = zoo.first_site("softmax_kernel"), Edit("test", "", {"num_warps": 1})
    wide, narrow = zoo.cases("softmax_kernel")

    def warps(case, edits, gpu=None):
        text = rendered(site, edits, gpu=gpu)
        replay = replace(site.replay(edit), call=case.call, candidate=text)
        return zoo.ask(ListLaunches(replay))[0].step.options["num_warps"]

    assert (warps(wide, {wide: edit}), warps(narrow, {wide: edit})) == (1, 4)
    assert warps(wide, {wide: edit}, "NVIDIA H200") == 4
    both = {wide: edit, narrow: Edit("test", "", {"num_warps": 2})}
    assert (warps(wide, both), warps(narrow, both)) == (1, 2)


def test_a_second_run_leaves_a_tuned_launch_alone_and_adds_another_shape(zoo):
    site, edit = zoo.first_site("softmax_kernel"), Edit("test", "", {"num_warps": 1})
    wide, narrow = zoo.cases("softmax_kernel")

    def launch(case, text):
        replay = replace(site.replay(edit), call=case.call, candidate=text)
        return zoo.ask(ListLaunches(replay))[0]

    once = site.replay(edit).candidate
    assert "has tuned this launch already" in launch(wide, once).obstacle
    assert launch(narrow, once).site == narrow.launch.site
    twice = rendered(site, {narrow: Edit("test", "", {"num_warps": 2})}, once)
    assert [launch(case, twice).step.options["num_warps"] for case in (wide, narrow)] == [1, 2]
    assert twice.count("def _kernelopt_is_tuned_for") == 1


def test_the_helper_moves_up_when_an_earlier_launch_is_edited(zoo):
    site, edit = zoo.first_site("sum_kernel"), Edit("test", "", {"num_warps": 1})
    earlier = zoo.cases("softmax_kernel")[0]
    text = site.render(site.rendered(edit), {earlier: edit}, site.context.environment)
    assert text.count("def _kernelopt_is_tuned_for") == 1
    assert text.index("def _kernelopt_is_tuned_for") < text.index("tuned = ")


def test_a_guard_reads_what_the_grid_reads_and_for_a_new_body_the_floats(zoo):
    site = zoo.first_site("scale_kernel")
    text = site.rendered(Edit("test", "", {"BLOCK": 128}))
    assert "(count, 128)," in text and "(factor, float)," in text
    assert "(factor, 2.0)," in site.rendered(with_body(site, "* factor", "* 2"))


def test_an_autotuned_kernel_that_works_in_place_is_pinned_with_its_heuristics(zoo):
    site, edit = zoo.first_site("scale_kernel"), Edit("test", "", {"BLOCK": 128})
    assert verdict(site, edit).passed
    [launch] = zoo.ask(ListLaunches(site.replay(edit)))
    assert launch.step.constants == {"bias_ptr": None, "HAS_BIAS": False, "BLOCK": 128}
    assert launch.step.grid == ("1", "1", "1")


def test_rows_are_tiled_in_place_with_the_comments_kept(zoo):
    site = zoo.first_site("square_kernel")
    [[edit, *_]] = propose.rewrites(tuner_of(site))
    assert verdict(site, edit).passed
    assert "start = (tl.program_id(0) // TILES) * n_cols  # of the row" in site.rendered(edit)
    short = replace(edit, settings={**edit.settings, "TILES": 1}, grid=(2,))
    assert verdict(site, short).rule == "screen"


def test_a_file_keeps_its_line_endings_and_gets_the_imports_that_the_guard_needs(zoo):
    site = zoo.first_site("square_kernel")
    [[edit, *_]] = propose.rewrites(tuner_of(site))
    source = SOURCE.replace("import torch\n", "# é\n").replace("\n", "\r\n")
    text = site.render(source, {site.case: edit}, site.context.environment)
    assert text.count("\n") == text.count("\r\n")
    assert ast.unparse(ast.parse(text).body[1]) == "import torch"


def test_what_cannot_be_judged_is_skipped_or_fails_with_the_reason(zoo):
    [hidden] = [target for target in zoo.targets if target.symbol == "note_kernel"]
    assert "neither an argument nor made in the call" in zoo.optimize(hidden).reason
    unused = zoo.optimize(replace(hidden, symbol="unused_kernel"))
    assert unused.outcome == "skipped" and "- command:" in unused.reason
    broken = zoo.optimize(config.command_target("echo no data; exit 7"))
    assert (broken.outcome, broken.exit_code) == ("failed", 2)
    assert "exit status 7\nno data" in broken.reason
    assert report.render_headline(Result((broken,))) == "Could not run 1 command"
    [idle] = zoo.commands.expand([config.command_target("echo nothing")])
    assert (zoo.optimize(idle).outcome, zoo.optimize(idle).exit_code) == ("failed", 2)
    loud = zoo.optimize(config.command_target("seq 1000000; exit 1"))
    assert loud.reason.endswith("999999\n1000000") and len(loud.reason) < 2000


def test_on_a_gpu_toy_sizes_are_skipped(zoo, monkeypatch):
    monkeypatch.setattr(zoo.commands, "environment", replace(zoo.commands.environment, gpu="H200"))
    result = zoo.optimize(next(t for t in zoo.targets if t.symbol == "sum_kernel"))
    assert result.outcome == "skipped" and "not exercised at a realistic size" in result.reason


def test_a_compiled_model_is_recorded_with_its_mode_and_options(zoo):
    gate, other = (target for target in zoo.targets if target.kind == "model")
    assert gate.train and gate.compile == {"fullgraph": True}
    assert "not by Inductor" in other.skip_reason
