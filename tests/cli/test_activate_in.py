import shutil

import pytest

from tests.support import cli
from tests.support.local_repo import CONFIG, LocalRepo

FACTORY = """\
import pretend_gpu, torch

def build():
    layers = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Tanh())
    return layers, (torch.randn(32, 64),)
"""


@pytest.mark.slow
def test_a_librarys_model_is_activated_in_the_file_that_the_config_names(tmp_path):
    repo = LocalRepo(tmp_path / "repo")
    listed = "targets:\n  - {model: 'tools/zoo.py:build', activate-in: app/serve.py}"
    repo.commit({CONFIG: listed, "tools/zoo.py": FACTORY, "app/serve.py": "import torch\n"})
    shutil.copy(cli.SOURCE.parent / "tests/support/pretend_gpu.py", repo.path)

    _, result = cli.kernelopt(
        "optimize", f"{repo.path}/tools/zoo.py:build", "--out", tmp_path / "o"
    )

    assert [target["outcome"] for target in result["targets"]] == ["improved"]
    patched = repo.git("apply", "--numstat", tmp_path / "o/patch.diff").split()[2::3]
    assert "app/serve.py" in patched and all(path.startswith("app/") for path in patched)
