import json
import os
import subprocess

import pytest

from kernelopt.engine.core import codec, protocol
from kernelopt.engine.core.types import DataFolder
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.worker.errors import UserCodeError
from kernelopt.engine.worker.system import frames, scratch_copy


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


def test_what_is_too_large_is_left_out_unless_it_is_shown_as_data(root, monkeypatch):
    images = {f"images/{n}.png": "" for n in range(4)}
    code = {f"lib/{n}.py": "" for n in range(4)}
    write(root, {**images, **code, "data/small": "1" * 4, "data/large": "1" * 8})
    monkeypatch.setattr(scratch_copy, "MAX_BYTES", 10)
    monkeypatch.setattr(scratch_copy, "MAX_DATA_FILES", 3)
    assert list_files(scratch_copy.make(root)) == {*code, "data/small"}

    shown = [DataFolder(str(root / "data"), "data")]
    monkeypatch.setenv(protocol.DATA_VARIABLE, json.dumps(codec.encode(shown)))
    assert (scratch_copy.make(root) / "data/large").read_text() == "1" * 8

    monkeypatch.setattr(scratch_copy, "MAX_FILES", 3)
    with pytest.raises(UserCodeError, match="--root"):
        scratch_copy.make(root)


def test_the_checkouts_code_is_recognized_under_either_path(root, monkeypatch):
    write(root, {"python/lib.py": ""})
    monkeypatch.syspath_prepend(root / "python")
    copy = scratch_copy.make(root)
    assert scratch_copy.list_import_folders(copy) == [copy, copy / "python"]
    assert {frames.locate(copy, f"{at}/python/lib.py") for at in (root, copy)} == {"python/lib.py"}
