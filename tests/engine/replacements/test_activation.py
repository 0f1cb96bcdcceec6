"""The import that a follow-up adds: where it goes, that it loads, and that it can be taken back."""

import ast
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from kernelopt.engine.replacements import activation
from kernelopt.engine.store.checkout import Checkout
from tests.support.folders import NET, add, commit

CLASS = "\n\nclass Net:\n    pass\n"
MAIN = '\n\nif __name__ == "__main__":\n    Net()\n'
USES = "\nUSED = [{}]\n"
PACKAGE = {"pkg/__init__.py": "", "pkg/layers.py": "Block = 1\n", "helpers.py": "", "zoo.py": ""}
OUTPUT = {"capture_output": True, "text": True}
RELEASED = Path(__file__).parents[2] / "released/finished-run/patch"


def write(root, files):
    commit(root, {path: text.encode() for path, text in files.items()})


def module(imports, names):
    return imports + USES.format(names) + CLASS


CLEAN = {
    "third_party.py": module("import os\n\nimport torch\n", "os, torch"),
    "between.py": module("import torch\n\nimport helpers\nimport zoo\n", "torch, helpers, zoo"),
    "before.py": module("import torch\n\nfrom pkg import layers\n", "torch, layers"),
    "only_ours.py": module('"""Doc."""\n\nimport zoo\n', "zoo"),
    "commented.py": module("# Why it is needed.\nimport zoo\n", "zoo"),
    "future.py": '"""Doc."""\n\nfrom __future__ import annotations\n' + CLASS,
    "docstring.py": '"""Doc."""\n' + CLASS,
    "bare.py": "#!/usr/bin/env python\n# About it.\n" + CLASS.lstrip(),
    "last.py": "import torch\n\n\nclass Net(torch.nn.Module):\n    pass\n",
    "late.py": module(
        'import os\n\nos.environ["A"] = str(1)\nSET = os.getcwd()\n\nimport torch  # noqa: E402\n',
        "torch",
    ),
    "19_relu.py": module("import pathlib\n\nimport torch\n", "pathlib, torch"),
    "20_gelu.py": CLASS.lstrip(),
    "pkg/plain.py": module("import torch\n", "torch"),
    "pkg/relative.py": module("import torch\n\nfrom .layers import Block\n", "torch, Block"),
    "pkg/merging.py": module("import torch\n\nfrom . import layers\n", "torch, layers"),
    "pkg/absolute.py": module("import torch\n\nfrom pkg.layers import Block\n", "torch, Block"),
    "pkg/script.py": "import torch\n\n\nclass Net(torch.nn.Module):\n    pass\n" + MAIN,
    "pkg/a_package_with_quite_a_long_name/and_another_one_within_that/net.py": module(
        "from pkg.layers import Block\n", "Block"
    ),
}
CONFIGS = {
    "defaults": "",
    "a custom order": "[tool.isort]\nforce_sort_within_sections = true\n"
    "known_first_party = ['torch']\n"
    "[tool.ruff.lint.isort]\nforce-sort-within-sections = true\nknown-first-party = ['torch']\n",
}
LINTERS = (
    "isort -q --check --diff .",
    "black -q --check --diff .",
    "ruff format -qn --diff .",
    "ruff check -qn --select E,F,I,B,UP .",
)


@pytest.mark.parametrize("config", CONFIGS)
def test_a_clean_file_stays_clean_and_removal_restores_it(tmp_path, config):
    def run(command):
        done = subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, **OUTPUT)
        assert done.returncode == 0, done.stdout + done.stderr

    write(tmp_path, PACKAGE | CLEAN | {"pyproject.toml": CONFIGS[config]})
    if CONFIGS[config]:
        run("ruff check -qn --select I --fix .")
    before = Checkout(tmp_path)
    changes = {path: activation.activate(before, path)[path] for path in CLEAN}
    commit(tmp_path, changes | {"kernelopt_replacements/__init__.py": b""})
    for command in LINTERS:
        run(command)
    for path, after in changes.items():
        assert activation.remove_activation(after) == before.read(path) != after
        assert activation.activate(Checkout(tmp_path), path) == {path: after}
    pinned = {Path(path).stem for path, after in changes.items() if b"isort: skip" in after}
    assert CONFIGS[config] or pinned == {"commented", "merging", "net"}


@pytest.mark.parametrize(
    "source",
    [
        b'"""Doc."""\nimport os\nos.environ["A"] = "1"\nimport torch\n# why\n@a\nclass Net: ...\n',
        b"from __future__ import annotations\nfrom a import (\n    b,\n)\ndef f(): ...\n",
        b"\xef\xbb\xbfimport torch\r\n\r\nclass Net: ...\r\n",
        b"\xef\xbb\xbfclass Net: ...\r\n",
        b"# coding: latin-1\nname = '\xe9'\nclass Net: ...\n",
        b"import torch",
        b"import torch\n  \nclass Net: ...",
        b"import torch; x = [\n    1,\n]\nclass Net: ...\n",
        b"\n\n@a\n@b\nclass Net: ...\n",
        b"",
    ],
)
@pytest.mark.parametrize("path", ["net.py", "1.py"])
def test_any_layout_keeps_its_meaning_and_its_bytes(tmp_path, source, path):
    (tmp_path / path).write_bytes(source)
    after = activation.activate(Checkout(tmp_path), path)[path]
    assert activation.remove_activation(after) == source
    compile(after, path, "exec")
    body = ast.parse(after).body
    [at] = [at for at, node in enumerate(body) if activation.is_activation(node)]
    assert not any(isinstance(node, ast.Import | ast.ImportFrom) for node in body[at + 1 :])
    assert [*map(ast.dump, body[:at] + body[at + 1 :])] == [*map(ast.dump, ast.parse(source).body)]
    assert b"\r" not in source or after.count(b"\r\n") == after.count(b"\n")


BY_PATH = "import runpy; runpy.run_path({!r})"
LOADED = (
    "import atexit, sys\n_ = atexit.register(lambda: print(*sys._kernelopt_folders, sep='|'))\n"
)
SOURCE = LOADED + CLASS
USER = "from models.net import Net\n"


@pytest.mark.parametrize(
    "files, path, is_plain, ways",
    [
        ({}, "net.py", True, ["net.py", "-m net", "-c import net"]),
        (PACKAGE, "pkg/net.py", True, ["-m pkg.net", "-c import pkg.net"]),
        (PACKAGE, "pkg/__init__.py", True, ["-c import pkg"]),
        ({"train.py": USER}, "models/net.py", True, ["train.py", "-m models.net"]),
        ({"models/train.py": "import net\n"}, "models/net.py", True, ["models/train.py"]),
        (
            {"train.py": USER, "models/test.py": "import net\n"},
            "models/net.py",
            False,
            ["train.py", "models/test.py"],
        ),
        (
            PACKAGE | {"pkg/net.py": SOURCE + MAIN},
            "pkg/net.py",
            False,
            ["pkg/net.py", "-m pkg.net", "-c import pkg.net"],
        ),
        ({}, "models/net.py", False, ["models/net.py", "-m models.net", "by path"]),
        ({"run.py": BY_PATH.format("net.py")}, "net.py", False, ["net.py", "by path"]),
        ({}, "level1/19_ReLU.py", False, ["by path"]),
    ],
)
def test_the_folder_is_activated_however_the_module_is_loaded(
    tmp_path, files, path, is_plain, ways
):
    write(tmp_path, files | {path: files.get(path) or SOURCE})
    add(tmp_path, "a", target=replace(NET, path=path))
    [statement] = filter(activation.is_activation, ast.parse((tmp_path / path).read_text()).body)
    assert isinstance(statement, ast.Import | ast.ImportFrom) == is_plain
    for way in ways:
        arguments = ["-Ic", BY_PATH.format(path)] if way == "by path" else way.split(" ", 1)
        done = subprocess.run([sys.executable, "-BS", *arguments], cwd=tmp_path, **OUTPUT)
        folder = (tmp_path / path).with_name("kernelopt_replacements")
        assert (done.stdout.strip(), done.stderr) == (str(folder), ""), way


def test_without_its_folder_a_module_that_is_loaded_by_path_still_loads(tmp_path):
    write(tmp_path, {"1.py": CLASS})
    exec(activation.activate(Checkout(tmp_path), "1.py")["1.py"], {"__file__": f"{tmp_path}/1.py"})
    exec(activation.activate(Checkout(tmp_path), "1.py")["1.py"], {})


@pytest.mark.parametrize("step", ["rewrite(None, object)", "edit('', [], {})"])
def test_a_folder_that_a_namesake_hides_is_activated_by_the_first_compile(tmp_path, step):
    for name in ("one", "two"):
        write(tmp_path / name, {f"{name}.py": CLASS})
        add(tmp_path / name, "a", target=replace(NET, path=f"{name}.py"))
    program = f"""{LOADED}
import one, two
assert one.kernelopt_replacements is two.kernelopt_replacements
sys.modules["torch"] = sys.modules["triton"] = type("Other", (), {{"__version__": "0"}})
one.kernelopt_replacements.status.__self__.{step}
assert two.kernelopt_replacements.status()["folder"].endswith("two/kernelopt_replacements")
"""
    env = {"PYTHONPATH": "one:two"}
    done = subprocess.run([sys.executable, "-BSc", program], cwd=tmp_path, env=env, **OUTPUT)
    assert done.returncode == 0, done.stderr
    assert [Path(each).parent.name for each in done.stdout.strip().split("|")] == ["one", "two"]


def test_migrating_a_folder_replaces_each_format_1_line(tmp_path):
    root = shutil.copytree(RELEASED, tmp_path / "repo")
    old = (root / "net.py").read_bytes()
    (root / "other.py").write_bytes(old)
    assert activation.is_activated(old) and b"__import__" in old
    add(root, "a")
    for new in ((root / "net.py").read_bytes(), (root / "other.py").read_bytes()):
        assert b"\nimport kernelopt_replacements" in new and b"__import__" not in new
        assert activation.remove_activation(new) == activation.remove_activation(old)
