"""Builds a system call filter with libseccomp, and receives the calls that it passes on."""

import contextlib
import ctypes
import errno
import fcntl
import os
import struct
from pathlib import Path

from kernelopt.engine.processes.supervisor import linux

LIBRARY = "libseccomp.so.2"

ALLOW = 0x7FFF0000
NOTIFY = 0x7FC00000
_ERRNO = 0x00050000
_MASKED_EQUAL = 7
_SET_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5
_RECEIVE, _SEND, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40182103
_CONTINUE = _AT_NUMBER = 1
_AT_FDCWD = -100
_PATH_MAX = 4096
# An older libseccomp lacks these names. Calls this new have one number on every architecture.
_RECENT = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466, "file_setattr": 469}


def fail_with(code: int) -> int:
    return _ERRNO | code


class Filter:
    """A filter allows all that no rule names, and kills a thread that uses another ABI."""

    def __init__(self) -> None:
        self._library = ctypes.CDLL(LIBRARY)
        self._library.seccomp_init.restype = ctypes.c_void_p
        self._context = ctypes.c_void_p(self._library.seccomp_init(ALLOW))
        self.names: dict[int, str] = {}

    def add(self, action: int, name: str, *conditions: tuple[int, int, int]) -> None:
        """Add a rule. A condition is an argument's index, a mask, and the value under that mask."""
        number = _RECENT.get(name) or self._library.seccomp_syscall_resolve_name(name.encode())
        if number == -1:
            raise OSError(errno.ENOSYS, f"libseccomp is too old to know {name}")
        if number >= 0:  # or else this architecture has no such call
            self.names[number] = name
            packed = b"".join(struct.pack("IIQQ", i, _MASKED_EQUAL, m, v) for i, m, v in conditions)
            self._call("seccomp_rule_add_array", action, number, len(conditions), packed)

    def load(self) -> int:
        """Apply the filter to this process, and return the descriptor that its calls arrive on."""
        with os.fdopen(os.memfd_create("filter"), "rb") as file:
            self._call("seccomp_export_bpf", file.fileno())
            file.seek(0)
            code = ctypes.create_string_buffer(instructions := file.read())
        program = struct.pack("HP", len(instructions) // 8, ctypes.addressof(code))
        # libseccomp 2.5 cannot ask that signals leave a call alone once the broker has it.
        load = (self._library.seccomp_syscall_resolve_name(b"seccomp"), _SET_FILTER)
        with contextlib.suppress(OSError):  # this flag came with Linux 5.19
            return linux.syscall(*load, _NEW_LISTENER | _WAIT_KILLABLE, program)
        return linux.syscall(*load, _NEW_LISTENER, program)

    def _call(self, function: str, *arguments: int | bytes) -> int:
        if (result := getattr(self._library, function)(self._context, *arguments)) < 0:
            raise OSError(-result, f"{function}: {os.strerror(-result)}")
        return int(result)


class Call:
    """A call is a system call of the worker's, which waits until it is answered."""

    def __init__(self, listener: int) -> None:
        self._listener = listener
        notification = fcntl.ioctl(listener, _RECEIVE, bytes(80))
        self._id, thread, self.number, *words = struct.unpack("=QI4xi12x6Q", notification)
        self.arguments: list[int] = words
        self.proc = Path(f"/proc/{thread}")

    def read(self, address: int, size: int) -> bytes:
        with linux.opened(self.proc / "mem", os.O_RDONLY) as memory:
            return os.pread(memory, size, address)

    def read_path(self, address: int) -> str:
        return os.fsdecode(self.read(address, _PATH_MAX).partition(b"\0")[0])

    def locate(self, path: str, folder: int = _AT_FDCWD) -> Path:
        """Return a path that means here what `path`, from the descriptor `folder`, means there."""
        folder = as_int(folder)
        start = self.proc / ("cwd" if folder == _AT_FDCWD else f"fd/{folder}")
        return start / path.replace("/proc/self/", f"{self.proc}/", 1)

    def install(self, descriptor: int, flags: int, at: int | None = None) -> int:
        """Give the worker a copy of `descriptor`, and return its number there."""
        placing = 0 if at is None else _AT_NUMBER
        new_flags = flags & os.O_CLOEXEC
        request = struct.pack("=QIIII", self._id, placing, descriptor, at or 0, new_flags)
        return int(fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(request)))

    def answer(self, result: int | None) -> None:
        """Return `result` to the worker, or `-errno`. With None, the kernel runs the call."""
        value, error = max(result or 0, 0), min(result or 0, 0)
        response = struct.pack("=QqiI", self._id, value, error, _CONTINUE if result is None else 0)
        with contextlib.suppress(FileNotFoundError):  # a signal interrupted the call
            fcntl.ioctl(self._listener, _SEND, response)


def as_int(argument: int) -> int:
    """Drop the upper half of an `int` argument, as the kernel does."""
    return ctypes.c_int(argument).value
