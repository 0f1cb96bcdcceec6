"""Chooses the sandbox for a job, and tells the report's readers which one was used."""

import logging
from dataclasses import replace

from kernelopt.engine.core.errors import CouldNotRun
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes import sandbox

NOT_SANDBOXED = (
    "This run was not sandboxed: the sandbox is set to none, so its code could read all that the "
    "machine's user can."
)
FORK_NEEDS_SANDBOX = (
    "A fork runs only under Docker or bubblewrap, and this machine uses neither. "
    "`kernelopt doctor` there says how to get one."
)

log = logging.getLogger(__name__)


def resolve(host: Host) -> Host:
    """Name the sandbox that will be used, so that `auto` cannot choose another one later."""
    return replace(host, sandbox=sandbox.resolve(host))


def resolve_for_fork(host: Host) -> Host | None:
    """Return None unless a stranger's code may run here. Landlock alone shares too much."""
    try:
        resolved = resolve(host)
    except CouldNotRun as error:
        if host.image:  # the daemon's own error says more
            raise
        log.debug("no sandbox works for a fork: %s", error)
        return None
    return resolved if resolved.sandbox in ("docker", "bubblewrap") else None


def list_notes(host: Host) -> tuple[str, ...]:
    """Return what a report must say about code that ran on this resolved host."""
    if host.sandbox == "landlock":
        return (sandbox.REMAINING_NETWORK,)
    return (NOT_SANDBOXED,) if host.sandbox == "none" else ()
