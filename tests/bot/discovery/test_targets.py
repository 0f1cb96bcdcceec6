import pytest

from kernelopt.bot.discovery.targets import load_config, select_targets
from kernelopt.engine import config
from kernelopt.engine.core.errors import BadInput
from tests.support.local_repo import CONFIG, FACTORY, KERNELBENCH, LocalRepo

LISTS_NET = "targets:\n  - model: net.py:build\n"


@pytest.fixture
def repo(tmp_path):
    return LocalRepo(tmp_path / "repo")


def names(targets):
    return [target.name for target in targets]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ([], ["net.py:build", "bench/m.py"]),
        (["./net.py", "net.py:build"], ["net.py:build"]),
        (["net.py:other"], ["net.py:other"]),
        (["bench/"], ["bench/m.py"]),
        (["ops.py"], ["bench/m.py"]),
        (["loose.py"], ["loose.py"]),
    ],
)
def test_targets_by_path(repo, paths, expected):
    models = {"net.py": FACTORY, "loose.py": FACTORY, "bench/m.py": "import ops\n" + KERNELBENCH}
    sha = repo.commit({CONFIG: LISTS_NET, "ops.py": "", **models})
    settings = load_config(repo.repository, sha)
    assert names(select_targets(repo.repository, sha, settings, paths)) == expected


@pytest.mark.parametrize("path", ["missing.py", "../util.py", "/util.py", "util.py", "a.py:b"])
def test_a_path_with_no_model_is_bad_input(repo, path):
    sha = repo.commit({"util.py": ""})
    with pytest.raises(BadInput, match=path):
        select_targets(repo.repository, sha, config.Config(), [path])
