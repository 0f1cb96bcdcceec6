"""Checks of this machine. The interpreter is tried the way a worker is started, sandbox and all."""

import json
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib import resources
from pathlib import Path

from kernelopt.bot.git import Repository
from kernelopt.cli.doctor.finding import Finding
from kernelopt.engine import codec, config, folders, sandbox
from kernelopt.engine.checkout import Checkout
from kernelopt.engine.errors import BadInput, KerneloptError
from kernelopt.engine.types import Host

_OLDEST = {"python": "3.10", "torch": "2.11", "triton": "3.6", "numpy": "1.24"}
_TIMEOUT_S = 120

Answers = dict[str, tuple[bool, str]]


def repository(folder: Path) -> Iterator[Finding]:
    if shutil.which("git") is None:
        yield Finding("git", "failed", "not on PATH", "install git 2.30 or newer")
        return
    yield Finding("git", "ok", Repository(Path()).text("version").removeprefix("git version "))
    try:
        root = Repository.containing(folder).path
    except BadInput:
        yield Finding("config", "warning", "not in a repository", "run this in one, or give --repo")
    else:
        yield _config(root)


def worker(host: Host) -> Iterator[Finding]:
    yield (confinement := _sandbox(host))
    if confinement.status == "failed":
        return
    try:
        answers = _selfcheck(host)
    except KerneloptError as error:
        yield Finding("python", "failed", str(error), "name a working one with --python or --image")
        return
    yield from (_version(host, name, *answers[name]) for name in _OLDEST)
    yield _compiler(*answers["compiler"])
    yield _gpu(host, *answers["gpu"])


def _sandbox(host: Host) -> Finding:
    optional = host.sandbox == "auto" and not host.image
    try:
        # Asking for bubblewrap by name gives the reason why `auto` would go without it.
        kind = sandbox.resolve(replace(host, sandbox="bubblewrap") if optional else host)
    except KerneloptError as error:
        if optional:
            return Finding("sandbox", "warning", "none, so forks are refused", str(error))
        return Finding("sandbox", "failed", "the one asked for cannot be used", str(error))
    return Finding("sandbox", "ok", kind)


def _config(root: Path) -> Finding:
    if not config.exists(root):
        return Finding("config", "warning", "there is none", "run kernelopt init to write one")
    try:
        targets = config.load(root).targets
    except BadInput as error:
        return Finding("config", "failed", str(error), "correct that line")
    for target in (target for target in targets if not target.commands):
        if not (root / target.path).is_file():
            detail = f"{target.path} does not exist"
            return Finding("config", "failed", detail, "give its path from the repository's root")
        if folders.is_gone(target, Checkout(root).read):
            detail = f"{target.path} does not define {target.factory or 'get_inputs'}"
            fix = "name a function that returns (module, inputs), as FILE.py:FUNCTION"
            return Finding("config", "failed", detail, fix)
    return Finding("config", "ok", f"targets listed: {len(targets)}")


def _version(host: Host, name: str, found: bool, detail: str) -> Finding:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version)[:2]]

    if found and numbers(detail) >= numbers(_OLDEST[name]):
        return Finding(name, "ok", detail)
    if name == "python":
        return Finding(name, "failed", detail, f"give --python version {_OLDEST[name]} or newer")
    where = host.image or host.python or sys.executable
    fix = f"pip install '{name}>={_OLDEST[name]}' for {where}, or name another with --python"
    return Finding(name, "failed", detail, fix)


def _compiler(works: bool, detail: str) -> Finding:
    if works:
        return Finding("compiler", "ok", detail)
    return Finding("compiler", "failed", detail, "install g++ and Python's headers (python3-dev)")


def _gpu(host: Host, works: bool, detail: str) -> Finding:
    if works:
        return Finding("gpu", "ok", detail)
    if not Path("/dev/nvidiactl").exists():
        fix = "use a machine with an NVIDIA GPU and its driver"
        return Finding("gpu", "warning", "none, so runs end as `unmeasured`", fix)
    fix = "install a CUDA build of torch that the driver supports, and check CUDA_VISIBLE_DEVICES"
    if host.image:
        fix += "; Docker also needs the NVIDIA Container Toolkit"
    elif not Path("/dev/nvidia-uvm").exists():
        fix = "run `nvidia-modprobe -u -c=0` at boot: a sandbox cannot create /dev/nvidia-uvm"
    return Finding("gpu", "failed", detail, fix)


def _selfcheck(host: Host) -> Answers:
    script = resources.files("kernelopt.engine").joinpath("worker/selfcheck.py").read_text()
    with tempfile.TemporaryDirectory(prefix="kernelopt-") as name:
        folder = Path(name)
        command = sandbox.Command(("-c", script), {}, folder, (), (folder,), folder / "log")
        process = sandbox.start(host, command)
        deadline = time.monotonic() + _TIMEOUT_S
        try:
            while (status := process.poll()) is None and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            process.kill()
        lines = command.log.read_text(errors="replace").strip().splitlines()
    for line in lines:
        if line.startswith('{"torch"'):
            return codec.decode(Answers, json.loads(line))
    ending = f"took over {_TIMEOUT_S} s" if status is None else f"ended with status {status}"
    raise BadInput(": ".join([f"the interpreter {ending}", *lines[-1:]]))
