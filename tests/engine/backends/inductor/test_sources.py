"""A region names its own lines, whichever code put its graph into the compiler's cache."""

import pytest

from kernelopt.engine.core.types import Target
from tests.support.engine import captured

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_gpu")]

MODEL = """import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        x = x @ self.weight
        x = x @ self.weight
        return x

def build():
    return Net(16, 16, bias=False), (torch.randn(8, 16),)
"""
TWINS = MODEL + MODEL.replace("Net", "Twin")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/kernelopt/cache/inductor"


def find_matmuls(root, files, path, *, train=False):
    for name, source in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(source)
    with captured(root, Target("net", path, factory="build", train=train)) as net:
        regions = net.capture.library_regions
    return {source for region in regions for source in region.sources}


@pytest.mark.parametrize(
    "path, source, lines",
    [
        ("copy/net.py", MODEL, (5, 6)),
        ("net.py", MODEL.replace("self.weight", "(self.weight)"), (5, 6)),
        ("net.py", TWINS, (15, 16)),
    ],
    ids=["another file", "other words", "another class"],
)
@pytest.mark.usefixtures("cache")
def test_other_code_with_the_same_graph_has_its_own_lines(tmp_path, path, source, lines):
    assert find_matmuls(tmp_path / "a", {"net.py": MODEL}, "net.py") == {"net.py:5", "net.py:6"}
    found = find_matmuls(tmp_path / "b", {"net.py": MODEL, path: source}, path)
    assert found == {f"{path}:{line}" for line in lines}


@pytest.mark.parametrize("train", [False, True])
def test_repeated_lines_that_moved_are_followed_with_no_new_compile(tmp_path, cache, train):
    find_matmuls(tmp_path / "a", {"net.py": MODEL}, "net.py", train=train)
    compiled = {*cache.glob("fxgraph/*/*"), *cache.glob("aotautograd/*")}
    found = find_matmuls(tmp_path / "b", {"net.py": "\n" * 10 + MODEL}, "net.py", train=train)
    assert found == {"net.py:15", "net.py:16"}
    assert compiled and compiled == {*cache.glob("fxgraph/*/*"), *cache.glob("aotautograd/*")}


def test_lines_are_found_with_the_cache_off(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_FORCE_DISABLE_CACHES", "1")
    assert find_matmuls(tmp_path, {"net.py": MODEL}, "net.py") == {"net.py:5", "net.py:6"}
