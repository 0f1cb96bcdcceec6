"""Restricts the files that this process and its children can open, with Landlock."""

import contextlib
import enum
import os
import struct
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

from kernelopt.engine.processes.supervisor import linux

SHARED_MEMORY = Path("/dev/shm")

# These numbers are the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_GET_VERSION = _RULE_PATH_BENEATH = 1
_CONNECT_TCP = 2
_SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS = 3
ABI_RENAME, ABI_TRUNCATE, ABI_TCP, ABI_IOCTL, ABI_SCOPES = 2, 3, 4, 5, 6

_Access = enum.IntFlag(
    "_Access",
    "EXECUTE WRITE_FILE READ_FILE READ_DIR REMOVE_DIR REMOVE_FILE MAKE_CHAR MAKE_DIR MAKE_REG "
    "MAKE_SOCK MAKE_FIFO MAKE_BLOCK MAKE_SYM REFER TRUNCATE IOCTL_DEV",
)
_SINCE = {_Access.REFER: ABI_RENAME, _Access.TRUNCATE: ABI_TRUNCATE, _Access.IOCTL_DEV: ABI_IOCTL}
_READ = _Access.EXECUTE | _Access.READ_FILE | _Access.READ_DIR
_WRITE = ~(_Access.MAKE_CHAR | _Access.MAKE_BLOCK | _Access.IOCTL_DEV)
_USE_DEVICE = _READ | _Access.WRITE_FILE | _Access.TRUNCATE | _Access.IOCTL_DEV
_OF_FILES = _USE_DEVICE & ~_Access.READ_DIR


class Policy(NamedTuple):
    """A policy is what a worker may reach under Landlock. Its paths are real, without links."""

    abi: int  # Landlock's version
    readable: list[str]
    writable: list[str]
    devices: list[str]
    hidden: list[str]  # inside what is readable
    max_processes: int  # threads included
    max_bytes: int  # of memory


def abi() -> int:
    """Return the version of Landlock in this kernel, or raise OSError if it has none."""
    return linux.syscall(_CREATE_RULESET, None, 0, _GET_VERSION)


def restrict(policy: Policy) -> None:
    """Apply the policy. This also hides the memory and environment of all processes outside."""
    handled = sum(access for access in _Access if policy.abi >= _SINCE.get(access, 1))
    network = _CONNECT_TCP if policy.abi >= ABI_TCP else 0
    scopes = _SCOPE_ABSTRACT_SOCKETS_AND_SIGNALS if policy.abi >= ABI_SCOPES else 0
    attributes = struct.pack("=QQQ", handled, network, scopes)
    ruleset = linux.syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    for path, access in _rules(policy):
        with contextlib.suppress(FileNotFoundError, PermissionError):  # the path stays closed
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            allowed = handled & (access if path.is_dir() else access & _OF_FILES)
            rule = struct.pack("=Qi", allowed, descriptor)
            linux.syscall(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
            os.close(descriptor)
    linux.syscall(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _rules(policy: Policy) -> Iterator[tuple[Path, int]]:
    hidden = set(map(Path, policy.hidden))
    above_hidden = {parent for path in hidden for parent in path.parents}
    for path in policy.readable:
        yield from _read_rules(Path(path), hidden, above_hidden)
    yield from ((Path(path), _WRITE) for path in policy.writable)
    yield from ((Path(path), _USE_DEVICE) for path in policy.devices)
    yield Path("/dev"), _Access.READ_DIR
    # Other programs' memory is there too, so only the broker opens these files.
    yield SHARED_MEMORY.resolve(), _Access.MAKE_REG | _Access.REMOVE_FILE


def _read_rules(
    path: Path, hidden: Set[Path], above_hidden: Set[Path]
) -> Iterator[tuple[Path, int]]:
    """Yield read rules. One covers all below it, so a folder that hides any is listed by entry."""
    if path in above_hidden:
        yield path, _Access.READ_DIR
        for entry in path.iterdir():
            if not entry.is_symlink():
                yield from _read_rules(entry, hidden, above_hidden)
    elif path not in hidden:
        yield path, _READ
