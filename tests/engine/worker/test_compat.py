"""Private torch names are reached through `compat` alone."""

import ast
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import kernelopt
from kernelopt.engine.worker import compat

PACKAGE = Path(kernelopt.__file__).parent
# The guards are copied to users, and the self-check runs as a script.
EXEMPT = ("compat.py", "guards.py", "selfcheck.py")
PRIVATE_PATH = re.compile(r"torch(\.\w+)*[.:]_(?!_)[\w.:]+")
PRIVATE_ATTRIBUTES = {name for name in dir(torch.nn.Module()) if re.fullmatch("_[^_].*", name)}
PRIVATE_ATTRIBUTES |= {"_orig_mod", "_schema", "_torchdynamo_orig_callable", "_precompile_config"}


def find_private_names(source, attributes=PRIVATE_ATTRIBUTES):
    names = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import():
                names += [alias.name for alias in node.names]
            case ast.ImportFrom():
                names += [f"{node.module}.{alias.name}" for alias in node.names]
            case ast.Attribute() if ast.unparse(node.value) != "self":
                names += [ast.unparse(node), node.attr]
            case ast.Call(func=ast.Name(id="getattr" | "hasattr" | "setattr")):
                name = str(getattr(node.args[1], "value", ""))
                names += [f"{ast.unparse(node.args[0])}.{name}", name]
    return {name for name in names if PRIVATE_PATH.fullmatch(name) or name in attributes}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch import _C",
        "from torch.utils._pytree import tree_map",
        "def f(): torch.cuda._sleep(1)",
        "getattr(torch, '_C')",
        "module._compiled_call_impl = None",
        "hasattr(module, '_orig_mod')",
    ],
)
def test_the_scan_sees_a_private_name(source):
    assert find_private_names(source)


def test_no_other_module_names_a_private_part_of_torch():
    found = {}
    for file in (
        file for part in ("engine", "bot", "cli") for file in (PACKAGE / part).rglob("*.py")
    ):
        if file.name not in EXEMPT and "templates" not in file.parts:
            attributes = PRIVATE_ATTRIBUTES if "worker" in file.relative_to(PACKAGE).parts else ()
            found[file] = find_private_names(file.read_bytes(), attributes)
    assert len(found) > 100
    assert {file: names for file, names in found.items() if names} == {}


def test_the_installed_torch_has_every_name_that_is_looked_up_lazily():
    paths = re.findall(r'_lazy\w*\(\s*"([^"]+)"', Path(compat.__file__).read_text())
    assert len(paths) > 10
    for path in paths:
        assert pkgutil.resolve_name(path) is not None


def test_importing_it_loads_neither_triton_nor_a_compiler():
    script = "import sys, kernelopt.engine.worker.compat; print(*sys.modules)"
    env = {**os.environ, "PYTHONPATH": str(PACKAGE.parent)}
    loaded = subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split()
    assert {"triton", "torch._dynamo", "torch._inductor"}.isdisjoint(loaded)
