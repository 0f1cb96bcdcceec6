"""Answers the worker's calls on sockets. It can connect only to itself and to the engine.

The broker never checks an address and then lets the call go on, since another thread could change
the address in between. It makes each connection itself.
"""

import contextlib
import errno
import ipaddress
import os
import re
import socket
import sys
from pathlib import Path

from kernelopt.engine.processes.supervisor import tree
from kernelopt.engine.processes.supervisor.files import Files
from kernelopt.engine.processes.supervisor.seccomp import Call, as_int

_TYPE_MASK = 0xF
_MAX_ADDRESS_BYTES = 128
_MAX_UNUSED = 256
_TCP_LISTEN = "0A"


class Sockets:
    """Makes the worker's sockets, and holds a copy of each until it is bound or connected.

    Event loops watch a socket before they connect it, so they would never hear from a new one.
    """

    def __init__(self, files: Files) -> None:
        self._files = files
        self._unused: dict[str | None, socket.socket] = {}  # by inode

    def create(self, call: Call, *, is_pair: bool) -> int | None:
        """Make a stream socket. Datagram sockets are refused: they send without connecting."""
        family, flags, protocol = map(as_int, call.arguments[:3])
        kind = flags & _TYPE_MASK
        if family == socket.AF_NETLINK and protocol == socket.NETLINK_ROUTE:
            return None  # this is how a program lists the network interfaces
        is_tcp = kind == socket.SOCK_STREAM and protocol in (0, socket.IPPROTO_TCP)
        if family == socket.AF_UNIX and kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
            return None if is_pair else self._lend(call, socket.socket(family, kind), flags)
        if family in (socket.AF_INET, socket.AF_INET6) and is_tcp and not is_pair:
            return self._lend(call, _loopback_socket(family), flags)
        return -errno.EACCES

    def release(self, call: Call) -> None:
        """Drop the copy of a server's socket, which would keep its address in use."""
        if held := self._take(call):
            held.close()

    def connect(self, call: Call) -> int:
        descriptor, size = as_int(call.arguments[0]), as_int(call.arguments[2])
        address = call.read(call.arguments[1], max(0, min(size, _MAX_ADDRESS_BYTES)))
        family, held = int.from_bytes(address[:2], sys.byteorder), self._take(call)
        with held or _new_socket(call, descriptor, family) as connection:
            if family != connection.family:
                return -errno.EAFNOSUPPORT
            if family == socket.AF_UNIX:
                _connect_unix(connection, call, address[2:], self._files)
            else:
                _connect_tcp(connection, address)
            if not held:
                details = (call.proc / f"fdinfo/{descriptor}").read_text()
                flags = int(re.findall(r"flags:\s*(\d+)", details)[0], 8)
                _install(call, connection, flags, at=descriptor)
        return 0

    def _lend(self, call: Call, created: socket.socket, flags: int) -> int:
        self._unused[str(os.fstat(created.fileno()).st_ino)] = created
        for inode in [*self._unused][:-_MAX_UNUSED]:  # the worker may have closed them unseen
            if oldest := self._unused.pop(inode, None):
                oldest.close()
        return _install(call, created, flags)

    def _take(self, call: Call) -> socket.socket | None:
        return self._unused.pop(_socket_inode(call.proc / f"fd/{as_int(call.arguments[0])}"), None)


def _new_socket(call: Call, descriptor: int, family: int) -> socket.socket:
    """Make a socket to replace one that was bound, or that has failed to connect before."""
    if family in (socket.AF_INET, socket.AF_INET6):
        return _loopback_socket(family)
    inode = _socket_inode(call.proc / f"fd/{descriptor}")
    kinds = (int(row[4], 16) for row in _table("unix") if row[6] == inode)
    is_packet = socket.SOCK_SEQPACKET in kinds
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET if is_packet else socket.SOCK_STREAM)


def _connect_unix(connection: socket.socket, call: Call, name: bytes, files: Files) -> None:
    if name.startswith(b"\0"):
        listed = [os.fsdecode(name.replace(b"\0", b"@"))]
        _require_own({row[6] for row in _table("unix") if row[7:] == listed and int(row[3], 16)})
        connection.connect(name)
    else:
        path = call.locate(os.fsdecode(name.partition(b"\0")[0]))
        # Clients of optional daemons, as libcuda is of MPS, expect to find no file.
        with files.pin_writable(path, errno.ENOENT) as pinned:
            connection.connect(str(pinned))


def _connect_tcp(connection: socket.socket, address: bytes) -> None:
    port, is_ipv4 = int.from_bytes(address[2:4], "big"), connection.family == socket.AF_INET
    host = ipaddress.ip_address(address[4:8] if is_ipv4 else address[8:24])
    plain = getattr(host, "ipv4_mapped", None) or host
    if not plain.is_loopback and not plain.is_unspecified:
        # In a container, the host's name leads to an address of its own, and torchrun uses it.
        if not _is_own_address(connection.family, str(host)):
            raise OSError(errno.ENETUNREACH, os.strerror(errno.ENETUNREACH))
        mapped = "" if is_ipv4 else "::ffff:"
        host = ipaddress.ip_address(f"{mapped}127.0.0.1" if plain.version == 4 else "::1")
    listeners = (row for row in _table("tcp") + _table("tcp6") if row[3] == _TCP_LISTEN)
    _require_own({row[9] for row in listeners if row[1].endswith(f":{port:04X}")})
    connection.connect((str(host), port))


def _is_own_address(family: int, host: str) -> bool:
    """Tell whether an address is this machine's, by binding to it, which sends nothing."""
    with socket.socket(family) as probe, contextlib.suppress(OSError):  # it is not ours
        probe.bind((host, 0))
        return True
    return False


def _loopback_socket(family: int) -> socket.socket:
    """Make a socket that no other machine can reach. Undoing that takes root."""
    created = socket.socket(family)
    created.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    return created


def _install(call: Call, connection: socket.socket, flags: int, at: int | None = None) -> int:
    connection.setblocking(not flags & os.O_NONBLOCK)
    return call.install(connection.fileno(), flags, at)


def _require_own(listeners: set[str]) -> None:
    own: set[str | None] = set()
    for process in tree.descendants(os.getpid()):
        with contextlib.suppress(OSError):  # it ended meanwhile
            own.update(map(_socket_inode, Path(f"/proc/{process.pid}/fd").iterdir()))
    if not listeners or not listeners <= own:
        raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))


def _socket_inode(descriptor: Path) -> str | None:
    with contextlib.suppress(OSError):  # it was closed meanwhile
        if found := re.fullmatch(r"socket:\[(\d+)\]", str(descriptor.readlink())):
            return found[1]
    return None


def _table(protocol: str) -> list[list[str]]:
    """Return the kernel's list of sockets, with the columns that proc_net(5) describes."""
    path = Path("/proc/net") / protocol
    text = os.fsdecode(path.read_bytes()) if path.exists() else ""
    return [row for line in text.split("\n")[1:] if len(row := line.split()) >= 7]
