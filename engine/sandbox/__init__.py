"""Starts a worker process that holds no secrets, and confines it if the host asks for that."""

import sys
from typing import Literal

from kernelopt.engine.errors import BadInput, CouldNotRun
from kernelopt.engine.sandbox import bubblewrap, container, environment
from kernelopt.engine.sandbox.process import Command, LocalProcess, Process
from kernelopt.engine.types import Host

__all__ = ["Command", "Process", "resolve", "start"]


def resolve(host: Host) -> Literal["bubblewrap", "docker", "none"]:
    """What will confine the worker. Only `auto` without an image may settle for nothing."""
    if host.image and host.sandbox not in ("auto", "docker"):
        raise BadInput(f"an image needs the docker sandbox, but the sandbox is {host.sandbox}")
    if host.image:
        container.check_daemon()
        return "docker"
    if host.sandbox == "docker":
        raise BadInput("the docker sandbox needs an image with torch and the model's packages")
    if host.sandbox == "none":
        return "none"
    problem = bubblewrap.problem()
    if problem and host.sandbox == "bubblewrap":
        raise CouldNotRun(problem)
    return "none" if problem else "bubblewrap"


def start(host: Host, command: Command) -> Process:
    kind = resolve(host)
    if kind == "docker":
        return container.start(host, command)
    if kind == "bubblewrap":
        return bubblewrap.start(host, command)
    words = [*command.wrapper, host.python or sys.executable, *command.arguments]
    return LocalProcess(words, {**environment.without_secrets(), **command.env}, command)
