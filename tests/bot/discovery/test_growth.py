"""Discovery's work grows in step with a repository, however its kernels are laid out."""

import cProfile
import pstats

import pytest

from kernelopt.bot.discovery import changes
from kernelopt.engine.config import Config
from tests.support.local_repo import LocalRepo

KERNEL = "import triton\n@triton.jit\ndef k{0}(x):\n    triton.language.store(x, 1)\n"
LAUNCHER = "def run{0}(x):\n    k{0}[(len(x),)](x)\n"


def gathered_by_stars(numbers):
    files = {f"ops/m{n}.py": f"from ops import *\n{KERNEL.format(n)}" for n in numbers}
    files["ops/__init__.py"] = "".join(f"from .m{n} import *\n" for n in numbers)
    return files | {"app.py": "from ops import *\n" + "".join(map(LAUNCHER.format, numbers))}


def in_one_table(numbers):
    each = KERNEL + "TABLE[{0}] = k{0}\ndef run{0}(x):\n    TABLE[{0}][(1,)](x)\n"
    return {"ops.py": "TABLE = {}\n" + "".join(map(each.format, numbers))}


def in_classes(numbers):
    each = KERNEL + "class Op{0}:\n    def run(self, x):\n        k{0}[(1,)](x)\n"
    return {"ops.py": "".join(map(each.format, numbers))}


def with_chained_constants(numbers):
    each = KERNEL + "N{0} = N{1} + 1\ndef run{0}(x):\n    k{0}[(N{0},)](x)\n"
    return {"ops.py": "".join(each.format(n, max(0, n - 1)) for n in numbers)}


@pytest.mark.parametrize(
    "layout", [gathered_by_stars, in_one_table, in_classes, with_chained_constants]
)
def test_four_times_the_kernels_take_four_times_the_calls(tmp_path, layout):
    def calls(count):
        repo = LocalRepo(tmp_path / str(count))
        before = layout(range(count))
        after = {path: text.replace("x, 1", "x, 2") for path, text in before.items()}
        shas = repo.change(before, after)
        with cProfile.Profile() as profile:
            targets = changes.find_targets(repo.repository, *shas, Config())
        assert len(targets) == count
        return pstats.Stats(profile).total_calls

    assert calls(160) < 4.05 * calls(40)
