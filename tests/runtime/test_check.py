"""`kernelopt check` on a patched checkout. Being current takes a GPU: see tests/gpu."""

import shutil

import pytest
import torch

from tests.support.cli import kernelopt

pytestmark = [pytest.mark.xdist_group("runtime"), pytest.mark.usefixtures("no_gpu")]

MANIFEST = "kernelopt_replacements/manifest.json"


@pytest.mark.parametrize(
    "file, old, new, code, cause",
    [
        ("net.py", "", "", 3, "there is no GPU to measure on"),
        ("net.py", "batch=20", "batch=21", 1, "has other shapes or types now"),
        ("net.py", "[__import__", "# [__import__", 1, "nothing activates"),
        ("kernelopt_replacements/*mul*.py", "tl_math.cos", "tl_math.sin", 1, "correctness gate"),
        (MANIFEST, torch.__version__, "2.0.0", 1, "was verified for torch 2.0.0"),
    ],
    ids=["unchanged", "new shapes", "not activated", "edited kernel", "other torch"],
)
@pytest.mark.slow
def test_it_says_what_changed(patched, tmp_path, file, old, new, code, cause):
    repo = shutil.copytree(patched["static"], tmp_path / "repo")
    [path] = repo.glob(file)
    path.write_text(path.read_text().replace(old, new))
    exit_code, result = kernelopt("check", "--repo", repo)
    [target] = result["targets"]
    assert exit_code == code and cause in target["reason"], target
    failed_a_gate = bool(target["stale"] and target["stale"]["failed_a_gate"])
    assert failed_a_gate == (cause in ("nothing activates", "correctness gate"))


def test_a_repo_without_replacements_has_nothing_stale(tmp_path):
    exit_code, result = kernelopt("check", "--repo", tmp_path)
    assert (exit_code, result["targets"]) == (0, [])
