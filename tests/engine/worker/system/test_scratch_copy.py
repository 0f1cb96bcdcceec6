import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelopt.engine.core import codec, protocol
from kernelopt.engine.core.types import DataFolder
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.worker.system import copy_on_write, frames, scratch_copy


@pytest.fixture
def root(tmp_path, monkeypatch):
    root, copies = tmp_path / "repo", tmp_path / "run/w/copies"
    copies.mkdir(parents=True)
    monkeypatch.setenv(protocol.CHECKOUT_VARIABLE, str(root))
    monkeypatch.setenv(protocol.COPIES_VARIABLE, str(copies))
    return root


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def list_files(copy):
    return {os.path.relpath(f"{at}/{n}", copy) for at, _, names in os.walk(copy) for n in names}


def test_a_command_finds_what_it_would_at_home_and_overwrites_nothing(root):
    script = "#!/bin/sh\ncat ../beside alias .venv/pyvenv.cfg; echo new | tee out/ckpt > alias"
    write(root, {"run": script, "out/ckpt": "old ", "../beside": "far ", ".venv/pyvenv.cfg": "env"})
    (root / "run").chmod(0o555)
    (root / "alias").symlink_to("out/ckpt")
    os.mkfifo(root / "pipe")

    copy = scratch_copy.make(root)

    assert subprocess.check_output("./run", cwd=copy, text=True) == "far old env"
    assert (root / "out/ckpt").read_text() == "old "
    assert (copy / ".venv").is_symlink()
    assert (scratch_copy.make(root) / "out/ckpt").read_text() == "old "


def test_an_absolute_link_into_the_checkout_leads_into_the_copy(root):
    write(root, {"runs/1/ckpt": "old"})
    (root / "latest").symlink_to(root / "runs/1")
    (scratch_copy.make(root) / "latest/ckpt").write_text("new")
    assert (root / "runs/1/ckpt").read_text() == "old"


def test_a_patched_layout_is_copied_and_not_linked(root, tmp_path):
    write(root, {"net.py": "old", "lib/ops.py": "ops"})
    layout = Checkout(root).patched({"net.py": b"new"}).lay_out(tmp_path / "patched")

    copy = scratch_copy.make(layout)

    assert (copy / "net.py").read_text() == "new"
    assert list_files(copy) == {"net.py", "lib/ops.py"}


def read_files(folder):
    walk = os.walk(folder, followlinks=True)
    files = (Path(at, name) for at, _, names in walk for name in names)
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def run_guarded(copy, code):
    start = f"import os, pathlib, runpy, shutil; guard = runpy.run_path({copy_on_write.__file__!r})"
    lines = (start, "guard['install'](pathlib.Path.cwd())", code)
    subprocess.run([sys.executable, "-c", "\n".join(lines)], cwd=copy, check=True)


@pytest.fixture
def large(root, monkeypatch):
    """A checkout that is past every limit."""
    images = {f"images/cats/{n}.png": "cat" for n in range(4)}
    code = {f"lib/{n}.py": "code" for n in range(9)}
    write(root, {**images, **code, "data/small": "1", "data/large": "1" * 99, "zoo/net.py": ""})
    (root / "latest").symlink_to("data/large")
    for name, limit in (("MAX_BYTES", 10), ("MAX_DATA_FILES", 3), ("MAX_FILES", 12)):
        monkeypatch.setattr(scratch_copy, name, limit)
    return root


def test_what_is_too_large_to_copy_is_linked(large):
    copy = scratch_copy.make(large)
    assert read_files(copy) == read_files(large)
    links = {str(path.relative_to(copy)) for path in copy.rglob("*") if path.is_symlink()}
    assert links == {"data/large", "images/cats", "latest", "zoo"}


def test_a_patch_is_kept_past_every_limit(large, tmp_path):
    layout = Checkout(large).patched({"zoo/net.py": b"new" * 9}).lay_out(tmp_path / "patched")
    copy = scratch_copy.make(layout)
    assert read_files(copy) == read_files(large) | {"zoo/net.py": b"new" * 9}
    assert not (copy / "zoo/net.py").is_symlink()


@pytest.mark.parametrize(
    "code",
    [
        "open('data/large', 'w').write('2')",
        "open('latest', 'a').write('2')",
        "open('images/cats/0.png', 'r+').write('b')",
        "os.makedirs('images/cats/new'); open('images/cats/new/0.png', 'x')",
        "os.replace('images/cats/0.png', 'images/cats/1.png'); os.remove('images/cats/2.png')",
        "shutil.rmtree('images/cats')",
    ],
)
def test_a_write_through_a_link_changes_only_the_copy(large, code):
    before, copy = read_files(large), scratch_copy.make(large)
    run_guarded(copy, code)
    assert read_files(large) == before
    after = read_files(copy)
    subprocess.run([sys.executable, "-c", f"import os, shutil; {code}"], cwd=large, check=True)
    assert after == read_files(large)


def test_a_data_folder_is_not_written_through_its_place(root, tmp_path, monkeypatch):
    write(root, {"net.py": "", "../sets/ckpt": "old"})
    shown = [DataFolder(str(tmp_path / "sets"), "out")]
    monkeypatch.setenv(protocol.DATA_VARIABLE, json.dumps(codec.encode(shown)))
    run_guarded(copy := scratch_copy.make(root), "open('out/ckpt', 'a').write('er')")
    assert [(at / "ckpt").read_text() for at in (tmp_path / "sets", copy / "out")] == [
        "old",
        "older",
    ]


def test_the_checkouts_code_is_recognized_under_either_path(root, monkeypatch):
    write(root, {"python/lib.py": ""})
    monkeypatch.syspath_prepend(root / "python")
    copy = scratch_copy.make(root)
    assert scratch_copy.list_import_folders(copy) == [copy, copy / "python"]
    assert {frames.locate(copy, f"{at}/python/lib.py") for at in (root, copy)} == {"python/lib.py"}
