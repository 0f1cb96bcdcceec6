import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def clone(tmp_path):
    """A copy, since a build leaves files behind."""
    clone = tmp_path / "clone"
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info", ".ruff_cache", "ruff.toml")
    links = filter(Path.is_symlink, (ROOT / "src/kernelopt").iterdir())
    for folder in ("src", *(link.name for link in links)):
        shutil.copytree(ROOT / folder, clone / folder, symlinks=True, ignore=litter)
    for file in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / file, clone)
    return clone


def build(clone):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    return subprocess.run(command, cwd=clone, capture_output=True, text=True)


def test_the_wheel_holds_every_file_under_one_package(clone):
    sources = {
        f"kernelopt/{file.relative_to(root)}"
        for root, folder in ((clone, "bot"), (clone, "engine"), (clone / "src/kernelopt", "cli"))
        for file in (root / folder).rglob("*")
        if file.is_file()
    }
    built = build(clone)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert {"kernelopt/bot/action.py", "kernelopt/engine/worker/boot.py"} <= sources <= names
    assert "kernelopt/py.typed" in names
    assert all(name.startswith("kernelopt/") for name in names)


def test_a_clone_without_symbolic_links_does_not_build(clone):
    link = clone / "src/kernelopt/engine"
    link.unlink()
    link.write_text("../../engine")  # what git writes under core.symlinks=false
    built = build(clone)
    assert built.returncode != 0
    assert "core.symlinks=true" in built.stdout + built.stderr
