import pytest

from kernelopt.bot.discovery import changes
from kernelopt.bot.discovery.targets import select_targets
from kernelopt.engine.config import Config
from kernelopt.engine.core.types import Target
from tests.support.local_repo import LocalRepo

BODY = "(x):\n    tl.store(x, 1)\n"
BENCH = Target("python bench.py", "bench.py", commands=("python bench.py",))

LIBRARY = {
    "lib/__init__.py": "from .maths import square as squared",
    "lib/sizes.py": "WIDTH = 64\nDEPTH = 2\ndef warps(n): return 4\ndef unused(): return 5\n",
    "lib/maths.py": """\
import triton
from .sizes import DEPTH

@triton.jit
def square(x):
    return x * x

@triton.jit
def put(x):
    triton.language.store(x, square(DEPTH))
""",
    "lib/ops.py": """\
import torch, triton
import triton.language as tl
import lib.maths
from lib import sizes, squared
from lib.sizes import *

CONFIGS = [triton.Config({}, num_warps=1)]
if torch.version.hip:
    CONFIGS.append(triton.Config({}, num_warps=16))

@triton.autotune(configs=CONFIGS, key=[])
@triton.jit
def first(x, WIDTH: tl.constexpr):
    tl.store(x, squared(WIDTH + 10))

@triton.jit
def second(x):
    lib.maths.put(x + WIDTH)

@triton.jit
def third(x):
    tl.store(x, 30)

def run_first(x):
    first[(11,)](x, 8, num_warps=sizes.warps(1))

class Op(torch.autograd.Function):
    def forward(ctx, x):
        run_first(x)
        second[(12,)](x)

    def backward(ctx, x):
        pick()[(13,)](x)

def pick():
    return third
""",
    "app.py": "from lib.ops import third as k\ndef go(x):\n    k[(14,)](x)\n",
    "tests/test_ops.py": "from lib.ops import first\ndef test():\n    first[(15,)](0)\n",
}


@pytest.fixture
def repo(tmp_path):
    return LocalRepo(tmp_path / "repo")


def named(repo, before, after):
    targets = changes.find_targets(repo.repository, *repo.change(before, after), Config())
    return [(target.name, target.kind) for target in targets]


@pytest.mark.parametrize(
    "source",
    [
        f"import triton\n@triton.jit\ndef k{BODY}",
        f"import triton as t\n@t.heuristics({{}})\n@t.jit(debug=True)\ndef k{BODY}",
        f"from triton import jit as compiled\n@compiled\ndef k{BODY}",
        f"from triton.runtime.jit import *\n@jit\ndef k{BODY}",
        f"import triton\ndef k{BODY}fast = triton.autotune([], [])(triton.jit(k))",
        f"import triton\ndef k{BODY}k = triton.jit(debug=True)(k)",
        f"try:\n    import triton\nexcept ImportError:\n    pass\n@triton.jit\ndef k{BODY}",
        "def make(n):\n    import triton\n    @triton.jit\n    def k(x): pass\n    return k",
        "import triton\nclass A:\n    @staticmethod\n    @triton.jit\n    def k(x): pass",
        f"from compat import triton\n@triton.jit\ndef k{BODY}",
        f"from compat import debugged\n@debugged\ndef k{BODY}",
        f"import compat\n@compat.tuned(4)\ndef k{BODY}",
        f"import triton\n@triton.jit\ndef k{BODY}def (",
    ],
)
def test_a_triton_kernel_is_found_however_it_is_decorated(repo, source):
    compat = """\
import functools, triton
debugged = functools.partial(triton.jit, debug=True)
def tuned(warps):
    def decorate(function):
        return triton.autotune([warps], [])(triton.jit(function))
    return decorate
"""
    assert named(repo, {"compat.py": compat}, {"ops.py": source}) == [("ops.py:k", "triton")]


@pytest.mark.parametrize(
    "source",
    [
        "import helion\n@helion.kernel\ndef k(x):\n    return x",
        "from helion import kernel as hk\n@hk(static_shapes=False)\ndef k(x):\n    return x",
        "import helion\ndef k(x):\n    return x\nfast = helion.kernel(k, config={})",
    ],
)
def test_a_helion_kernel_is_found_however_it_is_decorated(repo, source):
    assert named(repo, {}, {"ops.py": source}) == [("ops.py:k", "helion")]


def test_other_compilers_comments_and_strings_are_no_kernels(repo):
    source = (
        f"import triton\nfrom numba import jit\n'@triton.jit'\n# @triton.jit\n@jit\ndef k{BODY}"
    )
    assert named(repo, {}, {"ops.py": source}) == []


@pytest.mark.parametrize(
    ("path", "old", "new", "expected"),
    [
        ("lib/ops.py", "30", "31", ["third"]),
        ("lib/ops.py", "+ 10", "+ 11", ["first"]),
        ("lib/ops.py", "num_warps=1)", "num_warps=2)", ["first"]),
        ("lib/ops.py", "num_warps=16", "num_warps=8", ["first"]),
        ("lib/ops.py", "version.hip", "version.cuda", ["first"]),
        ("lib/maths.py", "x * x", "x * x * 1", ["first", "second"]),
        ("lib/maths.py", "square(DEPTH)", "DEPTH", ["second"]),
        ("lib/sizes.py", "DEPTH =", "RENAMED =", ["second"]),
        ("lib/__init__.py", "square as", "put as", ["first"]),
        ("lib/sizes.py", "DEPTH = 2", "DEPTH = 3", ["second"]),
        ("lib/sizes.py", "64", "128", ["second"]),  # in `first` it is a parameter
        ("lib/sizes.py", "return 4", "return 8", ["first"]),
        ("lib/sizes.py", "return 5", "return 6", []),
        ("lib/ops.py", "(11,)", "(21,)", ["first"]),
        ("lib/ops.py", "(12,)", "(22,)", ["second"]),
        ("lib/ops.py", "(13,)", "(23,)", ["third"]),
        ("app.py", "(14,)", "(24,)", ["third"]),
        ("tests/test_ops.py", "(15,)", "(25,)", []),
        ("lib/ops.py", "def third(x):", "def third(x):\n    'Why.'  # how", []),
    ],
)
def test_a_change_names_the_kernels_that_it_reaches_and_no_others(repo, path, old, new, expected):
    assert LIBRARY[path].count(old) == 1
    found = named(repo, LIBRARY, {path: LIBRARY[path].replace(old, new)})
    assert found == [(f"lib/ops.py:{name}", "triton") for name in expected]


def test_removing_a_helpers_file_names_its_users(repo):
    found = named(repo, LIBRARY, {"lib/maths.py": None})
    assert [name for name, _ in found] == ["lib/ops.py:first", "lib/ops.py:second"]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ({"lib/sizes.py": "WIDTH = 2\nUNUSED = 1"}, ["a"]),
        ({"lib/sizes.py": "UNUSED = 1"}, ["a"]),
        ({"lib/sizes.py": None}, ["a"]),
        ({"lib/sizes.py": "WIDTH = 1\nUNUSED = 2"}, []),
        ({"lib/tuning.py": "WARPS = 8"}, ["b"]),
        ({"other.py": "WIDTH = 2"}, []),
    ],
)
def test_names_are_followed_through_several_star_imports(repo, after, expected):
    kernel = "@jit\ndef {}(x):\n    tl.store(x, {})\n".format
    before = {
        "lib/__init__.py": "from .common import *",
        "lib/common.py": "from triton import *\nfrom .sizes import *",
        "lib/sizes.py": "WIDTH = 1\nUNUSED = 1",
        "lib/tuning.py": "WARPS = 4",
        "other.py": "WIDTH = 1",
        "elsewhere.py": "from other import *\nfrom lib import *\nprint(jit, WIDTH)",
        "ops.py": "from lib import *\n" + kernel("a", "WIDTH") + kernel("b", "tuning.WARPS"),
    }
    before["ops.py"] += "import lib.tuning"
    assert named(repo, before, after) == [(f"ops.py:{name}", "triton") for name in expected]


def test_a_helion_kernel_is_named_by_its_helpers_and_its_callers(repo):
    kernel = "@helion.kernel\ndef {}(x):\n    return {}\n".format
    before = {
        "act.py": "def act(x):\n    return x + 1",
        "ops.py": "import helion, act\n"
        + kernel("a", "act.act(x)")
        + kernel("b", "x")
        + kernel("c", "x"),
        "use.py": "import ops\ndef use(x):\n    return ops.b(x)",
    }
    after = {"act.py": before["act.py"] + " + 1", "use.py": before["use.py"] + " * 2"}
    assert named(repo, before, after) == [("ops.py:a", "helion"), ("ops.py:b", "helion")]


def test_files_that_import_each_other_end(repo):
    before = {
        "a.py": "from b import *\nfrom b import x",
        "b.py": "from a import *\nfrom a.x import x",
    }
    kernel = "import triton\nfrom a import *\n@triton.jit\ndef k(p):\n    x.y(p)"
    assert named(repo, before, {"ops.py": kernel}) == [("ops.py:k", "triton")]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [(["lib"], ["first", "second", "third"]), (["lib/ops.py:second"], ["second"])],
)
def test_kernels_by_path(repo, paths, expected):
    targets = select_targets(repo.repository, repo.commit(LIBRARY), Config(), paths)
    assert [target.name for target in targets] == [f"lib/ops.py:{name}" for name in expected]


def test_a_kernel_is_skipped_until_a_command_may_run_it(repo):
    before = {**LIBRARY, "bench.py": "import app, torch\ntorch.compile(app.go)"}
    shas = repo.change(before, {"lib/ops.py": LIBRARY["lib/ops.py"].replace("30", "31")})
    (alone,) = changes.find_targets(repo.repository, *shas, Config())
    assert "- command: " in alone.skip_reason

    (joined,) = changes.find_targets(repo.repository, *shas, Config(targets=(BENCH,)))
    assert (joined.symbol, joined.commands, joined.skip_reason) == ("third", BENCH.commands, None)


@pytest.mark.parametrize(
    ("script", "path", "expected"),
    [
        ("import net", "bench.py", (BENCH,)),
        ("import net", "net.py", (BENCH,)),
        ("import net, triton", "net.py", ()),
        ("import net, triton\nclass Net(nn.Module): pass", "net.py", (BENCH,)),
        ("import net, triton\ntorch.compile(net.f)", "net.py", (BENCH,)),
    ],
)
def test_a_command_is_named_for_its_script_or_for_the_model_that_it_runs(
    repo, script, path, expected
):
    shas = repo.change({"bench.py": script, "net.py": ""}, {path: "f = 1"})
    assert changes.find_targets(repo.repository, *shas, Config(targets=(BENCH,))) == expected


TAKES_A_FUNCTION = """\
import triton

@triton.jit
def apply(x, F):
    triton.language.store(x, F(1))

@triton.jit
def plain(x):
    triton.language.store(x, 1)

def run(x, function):
    apply[(1,)](x, function)
    plain[(1,)](x)
"""
GELU = "import triton\n@triton.jit\ndef gelu(x):\n    return x * 2\n"


@pytest.mark.parametrize(
    ("callers", "expected"),
    [
        ({"app.py": "import ops, acts\nops.run(0, acts.gelu)"}, ["ops.py:apply"]),
        (
            {
                "table.py": "from acts import gelu as g\nACTS = {'gelu': g}",
                "app.py": "import ops, table\ndef f(x, name): ops.run(x, table.ACTS[name])",
            },
            ["ops.py:apply"],
        ),
        ({"app.py": "import ops, acts\nops.run(0, None)"}, []),
    ],
    ids=["argument", "table", "not passed"],
)
def test_a_helper_reaches_the_kernels_that_a_caller_passes_it_to(repo, callers, expected):
    before = {"ops.py": TAKES_A_FUNCTION, "far.py": TAKES_A_FUNCTION, "acts.py": GELU, **callers}
    found = named(repo, before, {"acts.py": GELU.replace("2", "3")})
    assert [name for name, _ in found] == expected


def test_a_copy_of_helion_in_the_repository_does_not_make_its_kernels_tritons(repo):
    # With several modules, the order of a set cannot give the right answer by luck.
    wraps = "import triton\ndef kernel(f):\n    triton.jit()\n"
    helion = {f"helion/m{n}.py": wraps for n in range(30)}
    helion["helion/__init__.py"] = "".join(f"from .m{n} import kernel\n" for n in range(30))
    kernel = "import helion\n@helion.kernel\ndef add(x):\n    return x\n"

    assert named(repo, helion, {"k.py": kernel}) == [("k.py:add", "helion")]
