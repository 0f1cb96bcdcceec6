"""The doctor checks this machine, and the services that are configured, with one read each."""

import json
import logging
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from http import HTTPStatus
from importlib import resources
from pathlib import Path
from typing import Literal

import requests

from kernelopt.bot.git.repository import Repository
from kernelopt.bot.github import credentials
from kernelopt.engine import config
from kernelopt.engine.core import codec, gpus, temporary
from kernelopt.engine.core.errors import BadInput, KerneloptError
from kernelopt.engine.core.redaction import redact
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes import sandbox
from kernelopt.engine.processes.sandbox import bubblewrap
from kernelopt.engine.replacements import folders
from kernelopt.engine.store.checkout import Checkout

_MIN_VERSIONS = {"python": "3.10", "torch": "2.11", "triton": "3.6", "numpy": "1.24"}
_MIN_GIT = "2.31"  # the first to take its config, and so the token, from the environment
_TIMEOUT_S = 120
_HTTP_TIMEOUT_S = 10

Answers = dict[str, tuple[bool, str]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed"]  # a warning: kernelopt runs, but does less
    detail: str
    fix: str = ""


def check_repository(folder: Path) -> Iterator[Finding]:
    fix = f"install git {_MIN_GIT} or newer"
    if shutil.which("git") is None:
        yield Finding("git", "failed", "not on PATH", fix)
        return
    version = Repository(Path()).run_text("version").removeprefix("git version ")
    if _parse_version(version) < _parse_version(_MIN_GIT):
        yield Finding("git", "failed", version, fix)
        return
    yield Finding("git", "ok", version)
    try:
        root = Repository.discover(folder).path
    except BadInput as error:
        log.debug("%s", error)
        yield Finding("config", "warning", "not in a repository", "run this in one, or give --repo")
    else:
        yield _check_config(root)


def check_worker(host: Host) -> Iterator[Finding]:
    """Check the interpreter by starting it as a worker would be started, in its sandbox."""
    yield (confinement := _check_sandbox(host))
    if confinement.status == "failed":
        return
    try:
        answers = _run_selfcheck(host)
    except KerneloptError as error:
        yield Finding("python", "failed", str(error), "name a working one with --python or --image")
        return
    yield from (_check_version(host, name, *answers[name]) for name in _MIN_VERSIONS)
    yield _check_compiler(*answers["compiler"])
    yield _check_gpu(host, *answers["gpu"], capability=answers["capability"][1])


def _check_sandbox(host: Host) -> Finding:
    try:
        kind = sandbox.resolve(host)
    except KerneloptError as error:
        return Finding("sandbox", "failed", "it cannot start", str(error))
    if kind == "landlock":
        detail = f"landlock, so forks are refused. {sandbox.REMAINING_NETWORK}"
        if host.sandbox == "auto":
            return Finding("sandbox", "warning", detail, bubblewrap.problem() or "")
        return Finding("sandbox", "ok", detail)
    return Finding("sandbox", "ok", kind)


def _check_config(root: Path) -> Finding:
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


def _parse_version(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)[:2]]


def _check_version(host: Host, name: str, found: bool, detail: str) -> Finding:
    if found and _parse_version(detail) >= _parse_version(_MIN_VERSIONS[name]):
        return Finding(name, "ok", detail)
    if name == "python":
        return Finding(
            name, "failed", detail, f"give --python version {_MIN_VERSIONS[name]} or newer"
        )
    where = host.image or host.python or sys.executable
    fix = f"pip install '{name}>={_MIN_VERSIONS[name]}' for {where}, or name another with --python"
    return Finding(name, "failed", detail, fix)


def _check_compiler(works: bool, detail: str) -> Finding:
    if works:
        return Finding("compiler", "ok", f"{detail}, with Python.h")
    return Finding("compiler", "failed", detail, "install g++ and Python.h (python3-dev)")


def _check_gpu(host: Host, works: bool, detail: str, capability: str) -> Finding:
    driver = f", driver {version}" if (version := gpus.driver_version()) else ""
    if works:
        refusal = gpus.explain_unsupported(detail, int(capability))
        detail += f", sm_{capability}{driver}"
        return Finding("gpu", "failed" if refusal else "ok", detail, refusal or "")
    if not gpus.is_expected():
        fix = "use a machine with an NVIDIA GPU and its driver, and check CUDA_VISIBLE_DEVICES"
        return Finding("gpu", "warning", "none, so runs end as `unmeasured`", fix)
    fix = gpus.advise(detail)
    if host.image:
        fix += ". Docker also needs the NVIDIA Container Toolkit"
    return Finding("gpu", "failed", detail + driver, fix)


def _run_selfcheck(host: Host) -> Answers:
    script = resources.files("kernelopt.engine").joinpath("worker/system/selfcheck.py").read_text()
    with temporary.folder() as folder:
        command = sandbox.Command(("-c", script), {}, folder, (), (folder,), folder / "log")
        process = sandbox.start(host, command)
        try:
            status = process.wait(_TIMEOUT_S)
        finally:
            process.kill()
        lines = redact(command.log.read_text(errors="replace")).strip().splitlines()
    for line in lines:
        if line.startswith('{"torch"'):
            return codec.decode(Answers, json.loads(line))
    ending = f"took over {_TIMEOUT_S} s" if status is None else f"ended with status {status}"
    raise BadInput(": ".join([f"the interpreter {ending}", *lines[-1:]]))


def check_github(env: Mapping[str, str]) -> Finding:
    try:
        found = credentials.from_environment(env)
    except BadInput as error:
        return Finding("github", "failed", str(error), "correct that variable")
    if found is None:
        detail = "no credentials, so nothing can be published from here"
        return Finding("github", "warning", detail, credentials.NO_CREDENTIALS)
    is_app = found.auth.token_type == "Bearer"
    answer = _get(f"{found.api_url}/{'app' if is_app else 'user'}", found.auth.token)
    # A workflow's token stands for no user, so it is known but forbidden there.
    if answer in (HTTPStatus.OK, HTTPStatus.FORBIDDEN):
        return Finding("github", "ok", f"{found.api_url} knows these credentials")
    if answer == HTTPStatus.UNAUTHORIZED:
        fix = "check the App's id and key" if is_app else "put a new token in GITHUB_TOKEN"
        return Finding("github", "failed", f"{found.api_url} refuses these credentials", fix)
    detail = f"{found.api_url} gave {answer}"
    return Finding("github", "failed", detail, "check GITHUB_API_URL and the network")


def check_llm(env: Mapping[str, str]) -> Finding:
    key, url = env.get("OPENAI_API_KEY", "").strip(), env.get("OPENAI_BASE_URL")
    if not key and not url:
        return Finding("llm", "ok", "not configured; the search needs none")
    answer = _get(f"{(url or 'https://api.openai.com/v1').rstrip('/')}/models", key)
    if answer == HTTPStatus.OK:
        return Finding("llm", "ok", "the endpoint lists its models")
    refused = answer in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
    fix = "check OPENAI_API_KEY" if refused else "check OPENAI_BASE_URL, which often ends in /v1"
    return Finding("llm", "warning", f"the endpoint gave {answer}", fix)


def _get(url: str, token: str) -> int | str:
    """Return the status or the kind of failure, but never its text, which may quote the token."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        return requests.get(url, headers=headers, timeout=_HTTP_TIMEOUT_S).status_code
    except (requests.RequestException, UnicodeError) as error:
        return f"no answer ({type(error).__name__})"
