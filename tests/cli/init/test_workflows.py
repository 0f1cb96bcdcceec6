import json

import pytest
import yaml

from kernelopt.cli import main
from kernelopt.engine import config
from kernelopt.engine.core.types import Settings
from tests.support.local_repo import FACTORY, KERNELBENCH, LocalRepo

WORKFLOW = ".github/workflows/kernelopt.yml"
WEEKLY = ".github/workflows/kernelopt-weekly.yml"
NO_INPUTS = FACTORY.partition("def build")[0]


@pytest.fixture
def repo(tmp_path):
    return LocalRepo(tmp_path / "repo")


def init(repo, *flags):
    return main(["init", "--repo", str(repo.path), *flags])


def step(repo, workflow=WORKFLOW):
    return yaml.safe_load((repo.path / workflow).read_text())["jobs"]["kernelopt"]["steps"][-1]


def test_a_factory_may_take_its_model_from_a_library(repo):
    zoo = """import timm, torch

def build():
    model = timm.create_model("resnet18").half()
    return model, torch.randn(2, 3, 32, 32)

def with_config():
    return timm.create_model("resnet18"), timm.get_pretrained_cfg("resnet18")
"""
    repo.commit({"zoo.py": zoo})
    assert init(repo) == 0
    assert [target.name for target in config.load(repo.path).targets] == ["zoo.py:build"]


def test_a_path_stays_text_in_the_workflow(repo):
    assert init(repo, "--python", '/a "b"/${{ github.token }}/# data: \x85') == 0
    inputs = step(repo)["with"]
    assert inputs["python"] == "/a \"b\"/${{ '${{' }} github.token }}/# data: \x85"
    assert "data" not in inputs


def test_the_schedule_has_its_own_workflow_so_that_idle_days_disable_nothing_else(repo):
    assert init(repo, "--action", "team/kernelopt@v1", "--python", "/opt/python") == 0

    main, weekly = (yaml.safe_load((repo.path / w).read_text())[True] for w in (WORKFLOW, WEEKLY))
    assert list(weekly) == ["schedule"]
    assert "schedule" not in main and "merge_group" in main
    assert step(repo, WEEKLY) == step(repo)


def test_a_workflow_with_a_schedule_gets_advice_and_no_second_schedule(repo, capsys):
    repo.commit({WORKFLOW: "on:\n  schedule: [{cron: '0 0 * * 1'}]\n"})
    assert init(repo) == 0
    assert "may disable" in capsys.readouterr().out
    assert not (repo.path / WEEKLY).exists()


def test_factories_are_listed_and_commands_only_suggested(repo, capsys):
    functions = """
def large(width=8):
    net = Net().half()
    cases = [(torch.ones(n, width),) for n in (1, 2)]
    return net, cases

def sized(width):
    return Net(), [torch.ones(width)]

def with_optimizer():
    net = Net()
    return net, torch.optim.SGD(net.parameters())
"""
    models = {"net.py": f"import layer\n{FACTORY}{functions}", "bench.py": KERNELBENCH}
    repo.commit({**models, "layer.py": NO_INPUTS, "train.py": NO_INPUTS, "sets/a": ""})
    flags = ("--python", "/opt/my env/python", "--data", f"sets={repo.path}/sets")

    assert init(repo, "--action", "team/kernelopt@v1", *flags) == 0

    assert [t.name for t in config.load(repo.path).targets] == ["net.py:build", "net.py:large"]
    assert "kernelopt init -- python train.py\n" in capsys.readouterr().out
    inputs = {"gpu": "${{ matrix.gpu }}", "python": "/opt/my env/python"}
    inputs["data"] = f"sets={repo.path}/sets"
    assert step(repo) == {"uses": "team/kernelopt@v1", "with": inputs}


def test_an_empty_repository_gets_files_that_load(repo, capsys):
    assert init(repo) == 0
    assert config.load(repo.path) == config.Config(settings=Settings(library_calls="compete"))
    assert f"replace {step(repo)['uses']}" in capsys.readouterr().out


def test_the_action_is_the_commit_that_was_installed(repo, tmp_path, monkeypatch):
    origin = {"url": "https://github.com/team/kernelopt.git", "vcs_info": {"commit_id": "abc"}}
    (tmp_path / "kernelopt-1.dist-info").mkdir()
    (tmp_path / "kernelopt-1.dist-info/METADATA").write_text("Name: kernelopt")
    (tmp_path / "kernelopt-1.dist-info/direct_url.json").write_text(json.dumps(origin))
    monkeypatch.syspath_prepend(tmp_path)
    init(repo)
    assert step(repo)["uses"] == "team/kernelopt@abc"


def test_existing_files_are_kept(repo):
    repo.commit({".github/kernelopt.yaml": "budget: 1m", WORKFLOW: "mine"})
    assert init(repo) == 0
    assert repo.git("status", "--porcelain") == ""


def test_the_placeholder_is_a_step_for_as_long_as_the_workflow_has_it(repo, capsys):
    assert init(repo) == init(repo) == 0
    assert capsys.readouterr().out.count("replace OWNER/kernelopt@COMMIT") == 2


def test_bad_input_writes_nothing(repo, tmp_path):
    assert init(repo, "--action", "kernelopt") == 2
    assert init(repo, "python", "train.py") == 2
    assert init(repo, "--", " ") == 2
    assert init(repo, "--", "HF_TOKEN=abc", "python", "train.py") == 2
    assert main(["init", "--repo", str(tmp_path / "missing")]) == 2
    assert not (repo.path / ".github").exists()
