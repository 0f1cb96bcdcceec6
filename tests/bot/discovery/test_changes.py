import codecs
import logging

import pytest

from kernelopt.bot.discovery import changes
from kernelopt.bot.discovery.targets import load_config
from kernelopt.engine import config
from tests.support.local_repo import CONFIG, FACTORY, KERNELBENCH, LocalRepo

LISTS_NET = "targets:\n  - model: net.py:build\n"


@pytest.fixture
def repo(tmp_path):
    return LocalRepo(tmp_path / "repo")


def reached(repo, before, after):
    base, head = repo.change(before, after)
    settings = load_config(repo.repository, base)
    return changes.find_targets(repo.repository, base, head, settings)


def names(targets):
    return [target.name for target in targets]


def test_only_the_changed_models_are_named_and_none_is_run(repo, tmp_path):
    runs = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    before = {CONFIG: LISTS_NET, "net.py": FACTORY, "same.py": KERNELBENCH}
    after = {"net.py": runs + FACTORY, "1 new ü.py": runs + KERNELBENCH, "README.md": "words"}
    targets = reached(repo, before, after)
    assert names(targets) == ["net.py:build", "1 new ü.py"]
    assert not any(target.skip_reason for target in targets)
    assert not (tmp_path / "ran").exists()


def test_what_the_base_did_meanwhile_is_not_the_change(repo):
    _, head = repo.change({"a.py": KERNELBENCH}, {"b.py": KERNELBENCH})
    repo.git("switch", "main")
    base = repo.commit({"a.py": KERNELBENCH.replace("2", "3")})
    assert names(changes.find_targets(repo.repository, base, head, config.Config())) == ["b.py"]


@pytest.mark.parametrize(
    ("model", "statement", "helper"),
    [
        ("m.py", "import ops", "ops.py"),
        ("m.py", "import os, lib.ops as o", "lib/ops.py"),
        ("m.py", "from lib import (\n  other,  # (why)\n  ops as o,\n)", "lib/ops.py"),
        ("m.py", "from lib.ops import *", "lib/ops/__init__.py"),
        ("m.py", "from lib.other import f", "lib/__init__.py"),
        ("m.py", "def late():\n    import ops", "ops.py"),
        ("m.py", "if True: import \\\n ops", "ops.py"),
        ("m.py", "from lib import reexported", "lib/exported.py"),
        ("bench/m.py", "import ops", "bench/ops.py"),
        ("bench/m.py", "from pkg.ops import f", "src/pkg/ops.py"),
        ("bench/m.py", "import deep", "libs/one/python/deep/__init__.py"),
        ("pkg/nets/m.py", "from . import ops", "pkg/nets/ops.py"),
        ("pkg/nets/m.py", "from . import SIZE", "pkg/nets/__init__.py"),
        ("pkg/nets/m.py", "from ..ops import f", "pkg/ops.py"),
        ("pkg/nets/m.py", "from .important import f", "pkg/nets/important.py"),
    ],
)
def test_a_change_reaches_a_model_through_an_import(repo, model, statement, helper):
    library = {"lib/other.py": "", "lib/__init__.py": "from .exported import reexported"}
    before = {**library, model: f"{statement}\n{KERNELBENCH}", "far.py": KERNELBENCH, helper: "x=1"}
    assert names(reached(repo, before, {helper: "x=2"})) == [model]


def test_long_and_circular_chains_of_imports(repo):
    chain = {f"m{n}.py": f"import m{n + 1}, model" for n in range(30)}
    before = {**chain, "m30.py": "x = 1", "model.py": "import m0\n" + KERNELBENCH}
    assert names(reached(repo, before, {"m30.py": "x = 1.0"})) == ["model.py"]


@pytest.mark.parametrize(
    "statement",
    ['"""\nimport lib.ops\n"""', "# import lib.ops", "import lib.other", "from x import ops"],
)
def test_what_does_not_use_a_file_is_not_reached(repo, statement):
    library = {"lib/__init__.py": "from . import ops", "lib/other.py": "", "lib/ops.py": "x = 1"}
    before = {**library, "m.py": f"{statement}\n{KERNELBENCH}"}
    assert reached(repo, before, {"lib/ops.py": "x = 2"}) == ()


@pytest.mark.parametrize(
    "content",
    [
        "# why\n" + KERNELBENCH,
        '"""Module."""\n' + KERNELBENCH.replace("x):\n", 'x):\n        """Doubles."""\n'),
        KERNELBENCH.replace("(4, 8)", "(\n4,\n8,\n)"),
        codecs.BOM_UTF8 + KERNELBENCH.replace("\n", "\r\n").encode(),
        ("# coding: latin-1\n# é\n" + KERNELBENCH).encode("latin-1"),
        b"import kernelopt_replacements  # noqa: F401\n" + KERNELBENCH.encode(),
    ],
    ids=["comment", "docstrings", "layout", "bom and crlf", "latin-1", "activated"],
)
def test_a_change_to_no_code_names_nothing(repo, content):
    after = {"m.py": content, "kernelopt_replacements/kernel.py": KERNELBENCH}
    assert reached(repo, {"m.py": KERNELBENCH}, after) == ()


@pytest.mark.parametrize(
    "content", [KERNELBENCH + "def (", KERNELBENCH + "\0", KERNELBENCH.encode() + b"x = '\xff'"]
)
def test_a_model_that_does_not_parse_is_still_a_target(repo, content):
    assert names(reached(repo, {"m.py": KERNELBENCH}, {"m.py": content})) == ["m.py"]


def test_a_moved_model_counts_only_if_it_was_edited_too(repo):
    other = KERNELBENCH.replace("relu", "tanh")
    after = {"a.py": None, "x/a.py": KERNELBENCH, "b.py": None, "x/b.py": other + "n = 1\n"}
    assert names(reached(repo, {"a.py": KERNELBENCH, "b.py": other}, after)) == ["x/b.py"]


def test_removing_a_file_reaches_its_importers(repo):
    before = {"ops.py": "", "m.py": "import ops\n" + KERNELBENCH, "old.py": KERNELBENCH}
    assert names(reached(repo, before, {"ops.py": None, "old.py": None})) == ["m.py"]


@pytest.mark.parametrize(("kept", "expected"), [(LISTS_NET, ["net.py:build"]), ("", [])])
def test_a_removed_model_is_named_only_if_the_config_still_lists_it(repo, kept, expected):
    before = {CONFIG: LISTS_NET, "net.py": FACTORY}
    assert names(reached(repo, before, {CONFIG: kept, "net.py": None})) == expected


@pytest.mark.parametrize(
    "source",
    [
        FACTORY,
        "from torch.nn import Module as Base\nclass Net(Base): pass",
        "import torch.nn as nn\nclass Net(nn.Sequential): pass",
        "import torch, lib\nclass Net(lib.Base):\n  def forward(self): pass",
    ],
)
def test_a_module_without_inputs_is_skipped_with_lines_that_work(repo, source):
    (target,) = reached(repo, {}, {"my nets/#1.py": source})
    sentence, _, lines = target.skip_reason.partition("\n")
    assert "Net" in sentence and CONFIG in sentence
    assert names(config.parse(lines.encode(), CONFIG).targets) == ["my nets/#1.py:build"]


def test_a_factory_that_is_only_unlisted_is_not_asked_for_again(repo):
    source = "import torch\nclass Net(torch.nn.Module): ...\n"
    source += "def example():\n  return Net(), (torch.randn(2),)\n"
    (target,) = reached(repo, {}, {"net.py": source})
    sentence, _, lines = target.skip_reason.partition("\n")
    assert "Add a function" not in sentence
    assert names(config.parse(lines.encode(), CONFIG).targets) == ["net.py:example"]


def test_no_word_about_layers_of_a_target_tests_or_other_classes(repo):
    after = {
        "layer.py": FACTORY,
        "tests/test_net.py": FACTORY,
        "robot.py": "class Robot(Base):\n  def forward(self): 'no torch'",
        "op.py": "import torch\nclass Op(torch.autograd.Function):\n  def forward(ctx): pass",
    }
    assert names(reached(repo, {"m.py": "import layer\n" + KERNELBENCH}, after)) == ["m.py"]


def test_a_target_that_only_the_head_lists_waits_for_the_merge(repo):
    (target,) = reached(repo, {}, {CONFIG: LISTS_NET, "net.py": FACTORY})
    assert "once it is merged" in target.skip_reason


def test_a_file_that_cannot_be_decoded_is_logged_and_hides_no_other_change(repo, caplog):
    caplog.set_level(logging.DEBUG, "kernelopt")
    before = {
        "m.py": "import broken, ops\n" + KERNELBENCH,
        "broken.py": b"x = '\xff'",
        "ops.py": "",
    }

    assert names(reached(repo, before, {"ops.py": "x = 1"})) == ["m.py"]
    assert "broken.py" in caplog.text
