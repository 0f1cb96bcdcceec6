"""Checks of this machine. The interpreter is tried the way a worker is started, sandbox and all."""

import json
import re
import shutil
import sys
import time
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from kernelopt.bot.git.repository import Repository
from kernelopt.cli.doctor.finding import Finding
from kernelopt.engine import config
from kernelopt.engine.core import codec, gpus, temporary
from kernelopt.engine.core.errors import BadInput, KerneloptError
from kernelopt.engine.core.redaction import redact
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes import sandbox
from kernelopt.engine.processes.sandbox import bubblewrap
from kernelopt.engine.replacements import folders
from kernelopt.engine.store.checkout import Checkout

_OLDEST = {"python": "3.10", "torch": "2.11", "triton": "3.6", "numpy": "1.24"}
_OLDEST_GIT = "2.31"  # the first to take its config, and so the token, from the environment
_TIMEOUT_S = 120

Answers = dict[str, tuple[bool, str]]


def repository(folder: Path) -> Iterator[Finding]:
    fix = f"install git {_OLDEST_GIT} or newer"
    if shutil.which("git") is None:
        yield Finding("git", "failed", "not on PATH", fix)
        return
    version = Repository(Path()).run_text("version").removeprefix("git version ")
    if _numbers(version) < _numbers(_OLDEST_GIT):
        yield Finding("git", "failed", version, fix)
        return
    yield Finding("git", "ok", version)
    try:
        root = Repository.discover(folder).path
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
    try:
        kind = sandbox.resolve(host)
    except KerneloptError as error:
        return Finding("sandbox", "failed", "it cannot start", str(error))
    if kind == "landlock":
        detail = f"landlock, so forks are refused. {sandbox.remaining_network()}"
        if host.sandbox == "auto":
            return Finding("sandbox", "warning", detail, bubblewrap.problem() or "")
        return Finding("sandbox", "ok", detail)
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


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]


def _version(host: Host, name: str, found: bool, detail: str) -> Finding:
    if found and _numbers(detail) >= _numbers(_OLDEST[name]):
        return Finding(name, "ok", detail)
    if name == "python":
        return Finding(name, "failed", detail, f"give --python version {_OLDEST[name]} or newer")
    where = host.image or host.python or sys.executable
    fix = f"pip install '{name}>={_OLDEST[name]}' for {where}, or name another with --python"
    return Finding(name, "failed", detail, fix)


def _compiler(works: bool, detail: str) -> Finding:
    if works:
        return Finding("compiler", "ok", f"{detail}, with Python.h")
    return Finding("compiler", "failed", detail, "install g++ and Python.h (python3-dev)")


def _gpu(host: Host, works: bool, detail: str) -> Finding:
    driver = f", driver {version}" if (version := gpus.driver_version()) else ""
    if works:
        name, _, capability = detail.rpartition(", sm_")
        refusal = gpus.explain_unsupported(name, int(capability))
        return Finding("gpu", "failed" if refusal else "ok", detail + driver, refusal or "")
    if not gpus.is_expected():
        fix = "use a machine with an NVIDIA GPU and its driver, and check CUDA_VISIBLE_DEVICES"
        return Finding("gpu", "warning", "none, so runs end as `unmeasured`", fix)
    fix = gpus.advise(detail)
    if host.image:
        fix += ". Docker also needs the NVIDIA Container Toolkit"
    return Finding("gpu", "failed", detail + driver, fix)


def _selfcheck(host: Host) -> Answers:
    script = resources.files("kernelopt.engine").joinpath("worker/system/selfcheck.py").read_text()
    with temporary.folder() as folder:
        command = sandbox.Command(("-c", script), {}, folder, (), (folder,), folder / "log")
        process = sandbox.start(host, command)
        deadline = time.monotonic() + _TIMEOUT_S
        try:
            while (status := process.poll()) is None and time.monotonic() < deadline:
                time.sleep(0.05)
        finally:
            process.kill()
        lines = redact(command.log.read_text(errors="replace")).strip().splitlines()
    for line in lines:
        if line.startswith('{"torch"'):
            return codec.decode(Answers, json.loads(line))
    ending = f"took over {_TIMEOUT_S} s" if status is None else f"ended with status {status}"
    raise BadInput(": ".join([f"the interpreter {ending}", *lines[-1:]]))
