import pytest

from kernelopt.bot.discovery import changes
from kernelopt.bot.discovery.inputs import InputFinder
from kernelopt.bot.discovery.targets import load_config, select_targets
from kernelopt.bot.discovery.tree import SourceTree
from kernelopt.engine.config import command_target
from tests.support.local_repo import CONFIG, FACTORY, LocalRepo

EMPTY = (
    *("train.py", "net.py", "ft/train.py", "ft/small.py", "src/pkg/__init__.py", "src/pkg/fit.py"),
    *("src/pkg/__main__.py", "conftest.py", "tests/test_a.py", "tests/ops/test_b.py"),
    *("tests/ops/conftest.py", "tests/ops/util.py", "my configs/a.json", "configs/base.yaml"),
)
FILES = {
    **dict.fromkeys(EMPTY, ""),
    "configs/net.yaml": "base: base.yaml\n_target_: net.Net\nlr: 1.0e-3\nopt: torch.optim.Adam",
    "run.sh": "#!/bin/sh\n# don't\nset -e\ncd ft\npython \\\n  train.py $1\nsh ../run.sh",
    "pyproject.toml": "[project.scripts]\nfit-it = 'pkg.fit:main'",
}
NET = "configs/net.yaml configs/base.yaml net.py"
OPS = "conftest.py tests/ops/conftest.py tests/ops/test_b.py"


@pytest.fixture(scope="module")
def finder(tmp_path_factory):
    repo = LocalRepo(tmp_path_factory.mktemp("inputs") / "repo")
    return InputFinder(SourceTree(repo.repository, repo.commit(FILES)))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python train.py --out . --steps=5 2>&1 | tee log", "train.py"),
        ("python -m pkg.fit", "src/pkg/fit.py"),
        ("python -m pkg", "src/pkg/__main__.py"),
        ("fit-it --fast", "src/pkg/fit.py"),
        ("cd ft && python train.py small.py", "ft/train.py ft/small.py"),
        ("cd ./ft/; python -m train ../net.py", "ft/train.py net.py"),
        ("A=1 torchrun --nproc-per-node 2 ft/train.py", "ft/train.py"),
        ("torchrun --standalone --module pkg.fit", "src/pkg/fit.py"),
        (
            "accelerate launch --config_file configs/base.yaml train.py",
            "configs/base.yaml train.py",
        ),
        ("python train.py --config=configs/net.yaml", f"train.py {NET}"),
        ("python train.py --config-dir configs", f"train.py {NET}"),
        ("python train.py model._target_=net.Net", "train.py net.py"),
        ("pytest -q tests/ops -k 'a or b'", OPS),
        ("python -m pytest 'tests/ops/test_b.py::test[1]'", OPS),
        ("pytest tests/*/test_*.py --rootdir .", OPS),
        ("pytest", f"{OPS} tests/test_a.py"),
        ("bash run.sh", "run.sh ft/train.py"),
        ("bash -lc 'cd ft && python train.py'", "ft/train.py"),
        ("python -c 'import net; net.run()'", "net.py"),
        ("python train.py 'unclosed", "train.py"),
        ("cd /elsewhere && cd .. && make -C ../x", ""),
    ],
)
def test_the_files_that_a_command_names(finder, command, expected):
    assert finder.find(command_target(command)).all == set(expected.split())


def test_a_quoted_name_is_one_word(finder):
    assert finder.find(command_target("cat 'my configs/a.json'")).all == {"my configs/a.json"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"configs/net.yaml": "width: 2"}, ["python -m train", "net.py:build"]),
        ({"configs/net.yaml": None}, ["python -m train", "net.py:build"]),
        ({"configs/logs/csv.yaml": "new"}, []),
        ({"layers.py": "x = 1"}, ["python -m train"]),
        ({"zoo/a.py": "import layers  # why"}, []),
        ({"net.py": FACTORY + "x = 1"}, ["python -m train", "net.py:build"]),
        ({"README.md": "words"}, []),
    ],
)
def test_paths_add_files_and_what_those_load(tmp_path, change, expected):
    listed = """targets:
      - command: python -m train
        paths: [./configs/**, "!configs/logs/", zoo/*.py]
      - {model: "net.py:build", paths: [net.yaml]}
    """
    repo = LocalRepo(tmp_path / "repo")
    code = {"net.py": FACTORY, "zoo/a.py": "import layers", "layers.py": ""}
    base, head = repo.change({**FILES, **code, CONFIG: listed}, change)
    config = load_config(repo.repository, base)

    found = changes.find_targets(repo.repository, base, head, config)

    assert [target.name for target in found] == expected
    assert select_targets(repo.repository, head, config, ["layers.py"]) == config.targets[:1]
