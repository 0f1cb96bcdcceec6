"""Tries what a worker needs, and prints one line of JSON for `kernelopt doctor`.

It is run as text under the user's interpreter, so it imports nothing of kernelopt.
"""

import importlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Callable


def find_version(package: str) -> str:
    return str(importlib.import_module(package).__version__)


def find_gpu() -> str:
    import torch

    (torch.ones(1, device="cuda") + 1).item()
    return torch.cuda.get_device_name(0)


def find_capability() -> str:
    import torch

    major, minor = torch.cuda.get_device_capability(0)
    return f"{major}{minor}"


def find_compiler() -> str:
    """Return the C compiler, with which Triton builds a launcher for each kernel."""
    program = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "gcc"
    include = f"-I{sysconfig.get_path('include')}"
    words = [*shlex.split(program), "-fsyntax-only", include, "-xc", "-"]
    built = subprocess.run(words, input="#include <Python.h>", capture_output=True, text=True)
    if built.returncode:
        raise RuntimeError(built.stderr)
    return program


def attempt(probe: Callable[..., str], *arguments: str) -> tuple[bool, str]:
    try:
        return True, probe(*arguments)
    except Exception as error:  # noqa: BLE001 (a broken installation can raise anything)
        return False, str(error).strip().partition("\n")[0] or type(error).__name__


if __name__ == "__main__":
    answers = {name: attempt(find_version, name) for name in ("torch", "triton", "numpy")}
    answers["python"] = attempt(platform.python_version)
    answers["gpu"] = attempt(find_gpu)
    answers["capability"] = attempt(find_capability)
    answers["compiler"] = attempt(find_compiler)
    print("\n" + json.dumps(answers))
