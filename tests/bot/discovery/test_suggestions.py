from kernelopt.bot.discovery.suggestions import suggest_commands
from kernelopt.bot.discovery.tree import SourceTree
from tests.support.local_repo import LocalRepo

README = """\
    python train.py --weights $WEIGHTS
    python train.py missing.yaml
    $ python train.py \\
        config/train_small.py --lr=0.1  # quick
"""


def suggest(tmp_path, files, *, has_gpu=False):
    repo = LocalRepo(tmp_path / f"repo{has_gpu}")
    return suggest_commands(SourceTree(repo.repository, repo.commit(files)), has_gpu=has_gpu)


def test_scripts_are_suggested_as_the_readme_runs_them(tmp_path):
    names = ("train.py", "eval.py", "trainer.py", "train_utils.py", "config/train_small.py")
    files = {**dict.fromkeys(names, "import torch"), "run_lint.py": "", "README.md": README}
    assert suggest(tmp_path, files) == [
        "python train.py config/train_small.py --lr=0.1",
        "python eval.py",
    ]


def test_a_library_gets_what_exercises_its_kernels(tmp_path):
    files = {f"lib/op{n}.py": "@triton.jit\ndef kernel(): ..." for n in range(6)}
    files["lib/__init__.py"] = "from . import op0, op1, op2, op3, op4, op5"
    users = ("tests/test_op1.py", "tests/test_version.py", "bench/bench_op2.py", "demo/train.py")
    files |= dict.fromkeys(users, "import torch, lib")
    test, benchmark = "pytest tests/test_op1.py", "python bench/bench_op2.py"
    assert suggest(tmp_path, files) == [test, benchmark, "python demo/train.py"]
    assert suggest(tmp_path, files, has_gpu=True)[:2] == [benchmark, test]
