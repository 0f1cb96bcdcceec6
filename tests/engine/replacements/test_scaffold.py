"""The files that every folder shares, as a user's tools see them."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kernelopt
from kernelopt.engine.replacements.manifest import FOLDER
from tests.support.folders import add, commit
from tests.support.local_repo import FACTORY, LocalRepo


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    """A migrated folder, which has the loader, with every optional part of the runtime too."""
    repo = LocalRepo(tmp_path_factory.mktemp("scaffold") / "repo")
    commit(repo.path, {"net.py": FACTORY.encode(), f"{FOLDER}/runtime.py": b""})
    add(repo.path, "a")
    runtime, ignored = Path(kernelopt.__file__).with_name("runtime"), ("*.toml", "__pycache__")
    copy = {"ignore": shutil.ignore_patterns(*ignored), "dirs_exist_ok": True}
    shutil.copytree(runtime, repo.path / FOLDER / "runtime", **copy)
    return repo


@pytest.mark.parametrize(
    "command",
    [
        "black --diff --check --fast --workers 1",
        "isort --diff --check",
        "ruff format --diff --no-cache",
        "ruff check --select E,F,I,B,UP --no-cache",
    ],
)
def test_it_passes_common_linters_at_their_defaults(repo, command):
    run = [sys.executable, "-m", *command.split(), FOLDER]
    done = subprocess.run(run, cwd=repo.path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_it_parses_as_python_3_10_and_never_imports_kernelopt(repo):
    for file in (repo.path / FOLDER).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes(), feature_version=(3, 10))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not ast.unparse(node).split()[1].startswith("kernelopt"), file


def test_git_folds_the_runtime_and_the_data_and_shows_the_kernels(repo):
    repo.commit({})
    folded = repo.git("ls-files", ":(attr:linguist-generated)").split()
    shown = set(repo.git("ls-files", FOLDER).split()) - set(folded)
    assert {path.split("/")[1] for path in folded} == {"runtime", "runtime.py", "targets"}
    assert {path.split("/")[1] for path in shown} == {"kernels", "__init__.py", ".gitattributes"}
