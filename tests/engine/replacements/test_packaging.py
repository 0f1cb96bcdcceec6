"""Real wheels of projects that have merged a follow-up, built from their sdists."""

import json
import subprocess
import sys
import zipfile
from dataclasses import replace
from pathlib import PurePosixPath

import pytest

from kernelopt.engine.backends.inductor import prune
from kernelopt.engine.replacements import folders, packaging
from kernelopt.engine.store.checkout import Checkout
from tests.support.folders import NET, add, commit
from tests.support.local_repo import LocalRepo

BACKENDS = {
    "setuptools": "setuptools.build_meta",
    "hatch": "hatchling.build",
    "poetry": "poetry.core.masonry.api",
}
MODEL = "import sys\n\n\ndef build():\n    return sys\n"
BUILD = """
import importlib, os, sys, tarfile
backend, out = importlib.import_module(sys.argv[1]), sys.argv[2]
sdist = tarfile.open(os.path.join(out, backend.build_sdist(out)))
sdist.extractall(out, filter="data")
os.chdir(sdist.name.removesuffix(".tar.gz"))
backend.build_wheel(out)
"""
USE = "import json, {0}; print(json.dumps({0}.kernelopt_replacements.status()))"


def pyproject(builder, settings="", name="pkg"):
    system = f'[build-system]\nrequires = []\nbuild-backend = "{BACKENDS[builder]}"\n'
    project = f'[project]\nname = "{name}"  # ours\nversion = "1"\n'
    return {"pyproject.toml": f"{system}\n{project}\n{settings}\n[tool.other]\nkept = true\n"}


def setup_cfg(settings):
    text = f"[metadata]\nname = pkg\nversion = 1\n\n[options]\n{settings}\n\n[other]\nkept = 1\n"
    return {"setup.cfg": text, "setup.py": "from setuptools import setup\n\nsetup()\n"}


def setup_py(*arguments, is_tall=False):
    arguments = ('name="pkg"', 'version="1"', *arguments)
    text = (
        "".join(f"\n    {each}," for each in arguments) + "\n" if is_tall else ", ".join(arguments)
    )
    return {"setup.py": f"from setuptools import find_packages, setup\n\nsetup({text})\n"}


TOOL, WHEEL = "[tool.setuptools]\n", "[tool.hatch.build.targets.wheel]\n"
FIND = "[tool.setuptools.packages.find]\n"
# Each has its build files, the model's path, and whether the build must be told of the folder.
PROJECTS = {
    "automatic": (pyproject("setuptools"), "pkg/net.py", True),
    "automatic src": (pyproject("setuptools"), "src/pkg/net.py", True),
    "automatic module": (pyproject("setuptools"), "net.py", True),
    "automatic src module": (pyproject("setuptools"), "src/net.py", True),
    "find": (pyproject("setuptools", f'{FIND}include = ["pkg*"]\n'), "pkg/sub/net.py", True),
    "explicit": (
        pyproject("setuptools", f'{TOOL}packages = ["pkg"]\npackage-data = {{"*" = ["*.txt"]}}\n'),
        "pkg/net.py",
        True,
    ),
    "modules": (pyproject("setuptools", f'{TOOL}py-modules = ["net"]\n'), "net.py", True),
    "modules and find": (
        pyproject("setuptools", f'{TOOL}py-modules = ["net"]\n\n{FIND}include = ["pkg*"]\n'),
        "net.py",
        True,
    ),
    "cfg find": (setup_cfg("packages = find:"), "pkg/net.py", True),
    "cfg data": (
        setup_cfg("packages = pkg\n\n[options.package_data]\n* =\n    *.txt"),
        "pkg/net.py",
        True,
    ),
    "cfg modules": (setup_cfg("package_dir =\n    =src\npy_modules = net"), "src/net.py", True),
    "py find": (setup_py("packages=find_packages()"), "pkg/net.py", True),
    "py data": (
        setup_py('packages=["pkg"]', 'package_data={"pkg": ["*.txt"]}', is_tall=True),
        "pkg/net.py",
        True,
    ),
    "py modules": (setup_py('py_modules=["net"]', is_tall=True), "net.py", True),
    "hatch": (pyproject("hatch"), "src/pkg/net.py", False),
    "hatch ignoring": (pyproject("hatch") | {".gitignore": "*.json\n"}, "pkg/net.py", True),
    "hatch patterns": (pyproject("hatch", f'{WHEEL}include = ["*.py"]\n'), "pkg/net.py", True),
    "hatch module": (pyproject("hatch", name="net"), "net.py", True),
    "hatch listed": (pyproject("hatch", f'{WHEEL}packages = ["src/net.py"]\n'), "src/net.py", True),
    "poetry": (pyproject("poetry"), "pkg/net.py", False),
    "poetry module": (pyproject("poetry", name="net"), "src/net.py", True),
    "poetry patterns": (
        pyproject("poetry", '[tool.poetry]\npackages = [{ include = "pkg/**/*.py" }]\n'),
        "pkg/net.py",
        True,
    ),
    "poetry excluding": (
        pyproject("poetry", '[tool.poetry]\nexclude = ["**/*.json"]\n'),
        "src/pkg/net.py",
        True,
    ),
}
QUICK = ("explicit", "hatch module", "poetry module")


def lay_out(root, files, path):
    parents = [each for each in PurePosixPath(path).parents if each.name not in ("", "src")]
    files = {f"{each}/__init__.py": "" for each in parents} | {path: MODEL} | files
    commit(root, {name: text.encode() for name, text in files.items()})
    return replace(NET, name=f"{path}:build", path=path)


def install(root, builder, out):
    out.mkdir()
    command = [sys.executable, "-c", BUILD, BACKENDS.get(builder, BACKENDS["setuptools"]), out]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    zipfile.ZipFile(next(out.glob("*.whl"))).extractall(out / "installed")
    return out / "installed"


@pytest.mark.parametrize(
    "name", [pytest.param(it, marks=() if it in QUICK else pytest.mark.slow) for it in PROJECTS]
)
def test_an_installed_wheel_finds_its_replacements(tmp_path, name):
    files, path, needs_a_change = PROJECTS[name]
    target = lay_out(root := tmp_path / "repo", files, path)
    changed = add(root, "a", target=target).keys() & files.keys()
    assert bool(changed) == needs_a_change
    assert not add(root, "b", target=replace(target, name="other")).keys() & files.keys()

    installed = install(root, name.split()[0], tmp_path / "dist")

    use = USE.format(path.removeprefix("src/").removesuffix(".py").replace("/", "."))
    status = json.loads(subprocess.check_output([sys.executable, "-BSc", use], cwd=installed))
    assert (len(status["replacements"]), status["problems"]) == (2, [])
    [source, built] = (next(it.rglob("kernelopt_replacements")) for it in (root, installed))
    needed = {it.relative_to(source) for it in source.rglob("*") if it.suffix in (".py", ".json")}
    assert all((built / each).is_file() for each in needed)
    if "setup.py" in changed:
        subprocess.run([sys.executable, "-m", "black", "--check", root / "setup.py"], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["modules", "cfg modules", "py modules", "poetry module"])
def test_a_project_still_builds_once_the_folder_is_retired(tmp_path, name):
    files, path, _ = PROJECTS[name]
    add(root := tmp_path / "repo", "a", target=lay_out(root, files, path))
    folder = PurePosixPath(path).with_name("kernelopt_replacements")
    removal = folders.remove_folder(Checkout(root), folder)
    assert prune.is_removal(Checkout(root).read, removal)
    [build_file] = removal.keys() & files.keys()
    assert not prune.is_removal(Checkout(root).read, {build_file: removal[build_file] + b"x = 1\n"})
    commit(root, removal)
    subprocess.run(["rm", "-r", root / folder], check=True)
    assert (install(root, name.split()[0], tmp_path / "dist") / "net.py").read_text() == MODEL


@pytest.mark.slow
def test_a_script_beside_an_automatically_found_package_does_not_break_its_build(tmp_path):
    files = pyproject("setuptools") | {"pkg/__init__.py": "", "pkg/sub/a.py": ""}
    add(root := tmp_path / "repo", "a", target=lay_out(root, files, "train.py"))
    installed = install(root, "setuptools", tmp_path / "dist")
    held = sorted(str(file.relative_to(installed)) for file in installed.rglob("*.py"))
    assert held == ["pkg/__init__.py", "pkg/sub/a.py"]


@pytest.mark.parametrize(
    "files",
    [
        setup_py("packages=find_packages()", "package_data=find_data()"),
        {"setup.py": "from setuptools import setup\n\nsetup(**settings)\n"},
        {"pyproject.toml": "[project]\nname = = 1\n"},
    ],
)
def test_a_build_that_cannot_be_extended_is_left_alone_and_needs_no_folder(tmp_path, files):
    changes = add(tmp_path, "a", target=lay_out(tmp_path, files, "pkg/net.py"))
    assert not changes.keys() & files.keys()
    exec(changes["pkg/net.py"], {"__file__": str(tmp_path / "installed/pkg/net.py")})


@pytest.mark.parametrize(
    "files, path",
    [
        ({"pyproject.toml": "[tool.ruff]\nline-length = 100\n"}, "net.py"),
        (PROJECTS["explicit"][0], "experiments/net.py"),
        (PROJECTS["modules"][0], "train.py"),
    ],
)
def test_a_module_that_no_wheel_holds_changes_no_build(tmp_path, files, path):
    commit(tmp_path, {name: text.encode() for name, text in (files | {path: MODEL}).items()})
    assert not packaging.include_folder(Checkout(tmp_path), PurePosixPath(path))


@pytest.mark.parametrize("name", ["find", "cfg data", "py data", "hatch patterns"])
def test_follow_ups_for_two_folders_merge_in_either_order(tmp_path, name):
    repo, paths = LocalRepo(tmp_path / "repo"), ("pkg/net.py", "pkg/sub/net.py")
    crlf = {file: text.replace("\n", "\r\n") for file, text in PROJECTS[name][0].items()}
    targets = [lay_out(repo.path, crlf, path) for path in paths]
    repo.commit({})
    for number, target in enumerate(targets):
        repo.git("switch", "-c", f"follow-up-{number}", "main")
        changes = add(repo.path, "a", target=target)
        assert all(
            changes[f].count(b"\n") == changes[f].count(b"\r\n") for f in crlf.keys() & changes
        )
        repo.commit({})
    repo.git("merge", "--no-edit", "follow-up-0")
    assert len(folders.find(Checkout(repo.path))) == 2
