"""Runs the worker in a Docker container. The daemon must be local, since folders are shared."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import docker
from docker.errors import APIError, DockerException, ImageNotFound, NotFound
from docker.types import DeviceRequest, Mount

from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.sandbox import dotfiles, environment, exposure
from kernelopt.engine.processes.sandbox.process import Command, Process, exit_status, memory_limit
from kernelopt.engine.processes.sandbox.watchdog import Watchdog

log = logging.getLogger(__name__)

_LABEL = "kernelopt.worker"
_INTO_LOG = ("/bin/sh", "-c", 'exec "$@" >>"$0" 2>&1')


def check_daemon() -> None:
    with _reporting("cannot reach the Docker daemon"), contextlib.closing(docker.from_env()) as api:
        api.ping()


def start(host: Host, command: Command) -> Process:
    assert host.image
    command.log.touch()
    with _reporting(f"Docker cannot start {host.image}"):
        client = docker.from_env()
        # Stopped containers are left behind only by an engine that was itself killed.
        with ignoring("pruning old containers", APIError):  # another worker is at it
            client.containers.prune({"label": _LABEL, "until": "1h"})
        try:
            container = client.containers.create(host.image, **_options(host, command))
        except ImageNotFound:
            raise BadInput(f"Docker has no image {host.image}: pull or build it first") from None
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(container.remove, force=True)
            watchdog = Watchdog(command.log)
            on_failure.callback(watchdog.stop)
            container.start()
            on_failure.pop_all()
    return _Container(container, watchdog)


class _Container(Process):
    def __init__(self, container: Any, watchdog: Watchdog) -> None:
        self._container, self._watchdog = container, watchdog
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None:
            with _reporting("Docker lost the worker's container"):
                self._container.reload()
            if self._container.status in ("exited", "dead"):
                self._status = exit_status(self._container.attrs["State"]["ExitCode"])
        return self._status

    def kill(self) -> None:
        self._watchdog.stop()
        with _reporting("Docker cannot remove the worker"), ignoring("removing", NotFound):
            self._container.remove(force=True, v=True)
        if self._status is None:
            self._status = -9


def _options(host: Host, command: Command) -> dict[str, Any]:
    read_only = dict.fromkeys((command.cwd, *command.readable, *command.data), True)
    read_only |= dict.fromkeys((*command.writable, command.log), False)
    mounts = [
        Mount(str(path), str(path.resolve()), type="bind", read_only=flag)
        for path, flag in read_only.items()
    ]
    shown = [path for path, flag in read_only.items() if flag]
    hidden = {
        path / real.relative_to(path.resolve())
        for real in dotfiles.find((command.cwd, *command.readable), command.writable, command.data)
        for path in shown
        if real.is_relative_to(path.resolve())
    }
    masks = {str(path): "ro" for path in hidden if path.is_dir()}
    mounts += [
        Mount(str(path), os.devnull, type="bind", read_only=True)
        for path in sorted(hidden)
        if not path.is_dir()
    ]
    gpus = [DeviceRequest(count=-1, capabilities=[["gpu"]])] if exposure.gpu_devices() else []
    return {
        "entrypoint": [*_INTO_LOG, str(command.log)],
        "command": [*command.wrapper, host.python or "python3", *command.arguments],
        "environment": {**environment.for_sandbox(host_paths=False), **command.env},
        "working_dir": str(command.cwd),
        "user": f"{os.getuid()}:{os.getgid()}",  # files owned by root would break the clean-up
        "mounts": mounts,
        "tmpfs": {"/tmp": "exec,mode=1777", environment.SANDBOX_HOME: "exec,mode=1777", **masks},
        "read_only": True,
        "network_mode": "none",
        "hostname": "localhost",  # which Docker's /etc/hosts resolves
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges"],
        "mem_limit": memory_limit(host),
        "memswap_limit": memory_limit(host),
        "pids_limit": host.processes,
        "shm_size": "1g",
        "device_requests": gpus,
        "init": True,
        "labels": [_LABEL],
        "use_config_proxy": False,  # a proxy's URL may hold a password
    }


@contextlib.contextmanager
def _reporting(failure: str) -> Iterator[None]:
    try:
        yield
    except (DockerException, OSError) as error:
        raise CouldNotRun(f"{failure}: {error}") from error
