"""Activating loads no compiler, and hooks in when something else does."""

import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest

from kernelopt.engine.replacements.manifest import FOLDER
from kernelopt.runtime import hook
from kernelopt.runtime.plans import import_kernels
from tests.support.folders import add, commit

MODEL = "import os\n\n\ndef build(): ...\n"


def run(root, script, **env):
    command = [sys.executable, "-c", f"import json, sys\n{script}"]
    done = subprocess.run(command, cwd=root, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.fixture
def root(tmp_path):
    commit(tmp_path, {"net.py": MODEL.encode()})
    add(tmp_path, "a")
    return tmp_path


def test_importing_the_model_and_asking_for_the_status_load_neither_torch_nor_triton(root):
    script = f"import net, {FOLDER}; print(json.dumps([{FOLDER}.status(), [*sys.modules]]))"
    (status, modules), stderr = run(root, script)
    assert {"torch", "triton"}.isdisjoint(modules) and not stderr
    [entry] = status["replacements"]
    assert (entry["target"], entry["launches"]) == ("net.py:build", 0) and entry["reason"]


def test_the_report_at_exit_has_each_folder_once_under_whatever_names(root):
    shutil.copytree(root / FOLDER, root / "vendored" / "renamed")
    script = f"import net, {FOLDER}, vendored.renamed; print(json.dumps({FOLDER}.status()))"
    status, stderr = run(root, script, KERNELOPT_REPORT="1", KERNELOPT_DISABLE="1")
    [entry] = status["replacements"]
    assert "KERNELOPT_DISABLE" in entry["reason"]
    assert stderr.count(entry["name"]) == stderr.count(entry["reason"]) == 2


def test_the_status_says_when_a_build_left_the_data_out(root):
    shutil.rmtree(root / FOLDER / "targets")
    status, _ = run(root, f"import {FOLDER}; print(json.dumps({FOLDER}.status()))")
    assert (status["replacements"], len(status["problems"])) == ([], 1)


def test_a_damaged_file_leaves_the_other_targets_entries_in_force(root):
    (root / FOLDER / "targets" / "a_first.json").write_text("<<<<<<< HEAD")
    status, _ = run(root, f"import {FOLDER}; print(json.dumps({FOLDER}.status()))")
    assert (len(status["replacements"]), len(status["problems"])) == (1, 1)


def test_callbacks_follow_the_import_in_their_order_and_leave_no_trace(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("raise KeyError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    seen = []
    for name in ("first", "second"):
        hook.when_imported("watched", lambda name=name: seen.append(name))
    importlib.util.find_spec("watched")
    with pytest.raises(KeyError):
        importlib.import_module("watched")
    assert seen == []
    (tmp_path / "watched.py").write_text("is_whole = True")
    module = importlib.import_module("watched")
    hook.when_imported("watched", lambda: seen.append("late"))
    del sys.modules["watched"]
    assert seen == ["first", "second", "late"]
    assert type(module.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_a_kernel_file_gets_the_files_beside_it_as_they_are_now(tmp_path):
    for folder, text in (("a", "1"), ("b", "22"), ("a", "333")):
        files = {"kernel.py": b"from .shared import VALUE", "shared.py": f"VALUE = {text}".encode()}
        commit(tmp_path / folder, files)
        assert int(text) == import_kernels(tmp_path / folder / "kernel.py").VALUE
