"""`init -- COMMAND`, on a script that finds its settings, its code and its data by itself."""

import os
import sys

import pytest

from kernelopt.cli import main
from kernelopt.engine import config
from tests.support.local_repo import CONFIG, LocalRepo

pytestmark = pytest.mark.slow

TRAIN = """\
import importlib, json, pathlib, sys, torch

settings = json.loads(pathlib.Path("configs", sys.argv[1] + ".json").read_text())
size = int(pathlib.Path("../data/size.bin").read_text())
importlib.import_module(settings["module"]).double(torch.ones(size))
pathlib.Path("out.txt").write_text("new")
pathlib.Path("out.txt").read_text()
pathlib.Path("../env/pyvenv.cfg").read_text()
assert open("../large/ckpt.bin", "rb").read(3) == b"old"
torch.save({}, "../large/ckpt.bin")
"""
KERNEL = """\
import torch, triton
import triton.language as tl

@triton.jit
def kernel(x, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at) * 2)

def double(x):
    x = x.to(triton.runtime.driver.active.get_current_target().backend)
    kernel[(len(x) // 65536,)](x, 65536)
    return x
"""
FILES = {
    ".gitignore": "*.bin\nenv/",
    "env/pyvenv.cfg": "",
    "large/ckpt.bin": "old",
    "data/size.bin": "262144",
    "data/prepare.py": "",
    "app/train.py": TRAIN,
    "app/ops.py": KERNEL,
    "app/out.txt": "old",
    "app/configs/small.json": '{"module": "ops"}',
    "app/configs/unused.json": "{}",
}


def test_the_command_is_tried_and_listed_with_what_it_reads(tmp_path, monkeypatch, capsys):
    repo, mine = LocalRepo(tmp_path / "repo"), "budget: 5m  # mine\n"
    repo.commit({**FILES, CONFIG: mine})
    os.truncate(checkpoint := repo.path / "large/ckpt.bin", 2 << 30)
    monkeypatch.chdir(repo.path / "app")

    assert main(["init", "--", sys.executable, str(repo.path / "app/train.py"), "small"]) == 0

    [target] = config.load(repo.path).targets
    assert target.commands == ("cd app && python ../app/train.py small",)
    assert target.paths == ("app/configs/small.json",)
    assert (repo.path / CONFIG).read_text().startswith(mine)
    assert (repo.path / "app/out.txt").read_text() == "old"
    assert checkpoint.stat().st_size == 2 << 30
    said = capsys.readouterr().out
    assert "app/ops.py:kernel" in said
    assert f"--python {sys.executable} --data ../data --data ../large -- " in said


@pytest.mark.parametrize("command", ["exit 3", "true"], ids=["fails", "runs nothing"])
def test_nothing_is_written_for_a_command_that_cannot_be_searched(tmp_path, command):
    repo = LocalRepo(tmp_path / "repo")
    assert main(["init", "--repo", str(repo.path), "--", command]) == 2
    assert not (repo.path / ".github").exists()


def test_a_program_of_an_environment_brings_its_interpreter(tmp_path, capsys):
    repo = LocalRepo(tmp_path / "repo")
    repo.write({".venv/pyvenv.cfg": ""})
    assert main(["init", "--repo", str(repo.path), "--", f"{repo.path}/.venv/bin/torchrun"]) == 2
    assert f"{repo.path}/.venv/bin/python" in capsys.readouterr().err
