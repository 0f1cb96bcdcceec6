import subprocess

import pytest

from kernelopt.engine.core.types import Job
from kernelopt.engine.store.checkout import Checkout
from kernelopt.engine.store.rundir import RunDirectory
from tests.support.cli import kernelopt

LINES = [f"line {number}\n" for number in range(20)]


def test_a_patch_keeps_what_was_saved_after_the_search_read_the_file(tmp_path):
    file, checkout = tmp_path / "ops.py", Checkout(tmp_path)
    file.write_text("".join(LINES))
    patched = checkout.patched({"ops.py": b"tuned\n" + checkout.read("ops.py")})
    file.write_text("".join([*LINES, "saved meanwhile\n"]))
    subprocess.run(["git", "apply"], input=patched.trimmed().diff(), cwd=tmp_path, check=True)
    assert file.read_text() == "".join(["tuned\n", *LINES, "saved meanwhile\n"])


def test_a_file_that_was_saved_meanwhile_is_named(tmp_path):
    (tmp_path / "ops.py").write_text("first\n")
    checkout = Checkout(tmp_path)
    patched = checkout.patched({"ops.py": checkout.read("ops.py") + b"tuned\n", "new.py": b""})
    assert patched.changed_on_disk() == []
    (tmp_path / "ops.py").write_text("second\n")
    assert patched.changed_on_disk() == ["ops.py"]


@pytest.mark.parametrize("command", [("optimize", "--root", ".", "--resume"), ("answer",)])
def test_a_run_directory_has_one_writer(tmp_path, capfd, command):
    run = RunDirectory(tmp_path)
    run.write_job(Job(str(tmp_path), ()))
    with run.lock():
        assert kernelopt(*command, run.path)[0] == 3
    assert "another kernelopt is running" in capfd.readouterr().err
    assert kernelopt(*command, run.path)[0] == 0


def test_only_a_plain_utf8_file_that_a_patch_may_touch_can_be_edited(tmp_path):
    (tmp_path / ".github").mkdir()
    files = {"ops.py": b"# \xc3\xa9\n", "latin.py": b"# \xe9\n", ".github/ops.py": b""}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "link.py").symlink_to("ops.py")
    checkout = Checkout(tmp_path.resolve())
    editable = [name for name in (*files, "link.py") if not checkout.find_edit_obstacle(name)]
    assert editable == ["ops.py"]
