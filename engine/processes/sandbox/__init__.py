"""Starts a worker process that holds no secrets, and confines it if the host asks for that."""

import sys
from collections.abc import Callable
from typing import Literal

from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.sandbox import bubblewrap, environment, landlock
from kernelopt.engine.processes.sandbox.landlock import REMAINING_NETWORK
from kernelopt.engine.processes.sandbox.process import Command, Process, Supervised

__all__ = ["REMAINING_NETWORK", "Command", "Kind", "Process", "resolve", "start"]

Kind = Literal["docker", "bubblewrap", "landlock", "none"]

_ON_THE_HOST: dict[Kind, Callable[[], str | None]] = {
    "bubblewrap": bubblewrap.problem,
    "landlock": landlock.problem,
}


def resolve(host: Host) -> Kind:
    """Return what will confine the worker. Only an explicit `none` runs it unconfined."""
    if host.image and host.sandbox not in ("auto", "docker"):
        raise BadInput(f"an image needs the docker sandbox, but the sandbox is {host.sandbox}")
    if host.image:
        from kernelopt.engine.processes.sandbox import container  # `docker` is slow to import

        container.check_daemon()
        return "docker"
    if host.sandbox == "docker":
        raise BadInput("the docker sandbox needs an image with torch and the model's packages")
    if host.sandbox == "none":
        return "none"
    problems = []
    for kind, find_problem in _ON_THE_HOST.items():
        if host.sandbox in ("auto", kind):
            if not (problem := find_problem()):
                return kind
            problems.append(problem)
    if host.sandbox != "auto":
        raise CouldNotRun(problems[0])
    raise CouldNotRun(
        f"no sandbox works on this machine. {'. '.join(problems)}. Or name a Docker image. To run "
        "the model's code unconfined, pass `--sandbox none`, or `sandbox: none` to the Action"
    )


def start(host: Host, command: Command) -> Process:
    kind = resolve(host)
    if kind == "docker":
        from kernelopt.engine.processes.sandbox import container

        return container.start(host, command)
    if kind == "bubblewrap":
        return bubblewrap.start(host, command)
    if kind == "landlock":
        return landlock.start(host, command)
    words = [*command.wrapper, host.python or sys.executable, *command.arguments]
    return Supervised(words, {**environment.without_secrets(), **command.env}, command)
