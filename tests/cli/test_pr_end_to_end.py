"""`kernelopt pr` with the real engine, in the Triton interpreter."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.cli import SEEDED
from tests.support.local_repo import CONFIG, FACTORY, KERNELBENCH, LocalRepo
from tests.support.sandboxed import needs_bubblewrap


def pr(repo, *flags):
    command = [sys.executable, "-P", *SEEDED, "pr", "--base", "main", "--json", *flags]
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "XDG_CACHE_HOME": str(repo.path.parent)}
    done = subprocess.run(command, cwd=repo.path, env=env, capture_output=True, text=True)
    assert done.stdout, done.stderr
    output = json.loads(done.stdout)
    return done, output, {target["name"]: target for target in output["targets"]}


@pytest.mark.slow
def test_a_broken_target_does_not_stop_one_in_a_repo_with_its_own_engine_and_bot(tmp_path):
    repo = LocalRepo(tmp_path / "repo")
    model = "import engine\nfrom bot import arm\nassert engine.OURS and arm.OURS\n" + FACTORY
    before = {
        CONFIG: "targets:\n  - model: missing.py:build\n  - model: src/net.py:build\n",
        "src/net.py": model,
        "engine.py": "OURS = False",
        "bot/__init__.py": "",
        "bot/arm.py": "OURS = True",
    }
    broken = "raise ValueError('no weights')\n" + KERNELBENCH
    repo.change(before, {"engine.py": "OURS = True", "broken.py": broken, "loose.py": FACTORY})

    done, output, targets = pr(repo, "--no-compare")

    assert {name: target["outcome"] for name, target in targets.items()} == {
        "src/net.py:build": "unmeasured",
        "missing.py:build": "failed",
        "broken.py": "failed",
        "loose.py": "skipped",
    }, done.stderr
    assert done.returncode == 2
    assert "no weights" in done.stderr and "Traceback" not in done.stderr
    assert Path(output["run_directory"], "report.md").read_text().startswith("**No speed was")
    assert output["branch"] is None and repo.git("branch", "--list", "kernelopt/*") == ""
    assert repo.git("status", "--porcelain", "--ignored") == ""


@needs_bubblewrap
@pytest.mark.slow
def test_a_package_that_only_the_users_interpreter_has_works_in_the_sandbox(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    (packages / "torch.pth").write_text("\n".join(site.getsitepackages()))
    (packages / "only_theirs.py").touch()
    repo = LocalRepo(tmp_path / "repo")
    repo.change({}, {"m.py": "import only_theirs\n" + KERNELBENCH})

    done, _, targets = pr(repo, "--python", "../env/bin/python", "--sandbox", "bubblewrap")

    assert (done.returncode, targets["m.py"]["outcome"]) == (0, "unmeasured"), done.stderr
    assert targets["m.py"]["regions"] and targets["m.py"]["comparison"]["verdict"] == "new"
