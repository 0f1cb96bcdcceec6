from kernelopt.bot.discovery.needs import Needs, find_needs
from kernelopt.engine.config import command_target
from tests.support.local_repo import LocalRepo


def test_files_are_sorted_into_paths_data_and_those_to_commit(tmp_path):
    repo = LocalRepo(tmp_path / "repo")
    committed = {
        **{f"configs/{name}.yaml": "" for name in ("a", "b", "c/d")},
        "configs/model.yaml": "_target_: zoo.net.Net",
        "zoo/__init__.py": "from . import other",
        **dict.fromkeys(("zoo/net.py", "zoo/other.py", "plugin [1].py", "pyproject.toml"), ""),
        ".gitignore": "*.bin\ncache/\n.env",
    }
    repo.commit({**committed, "data/prepare.py": ""})
    ignored = dict.fromkeys(("data/a.bin", "cache/x/y", "cache/z/y", "top.bin", ".env"), "")
    new = {"train.py": "import helper", "helper.py": ""}
    repo.write(ignored | new)

    needs = find_needs(
        repo.repository,
        command_target("python train.py"),
        committed | ignored | new,
        runs_model=True,
    )

    assert needs == Needs(
        paths=("configs/**/*.yaml", "plugin ?1?.py"),
        data=("cache", "data", "top.bin"),
        uncommitted=("helper.py", "train.py"),
    )
