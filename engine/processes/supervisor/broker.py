"""Closes what Landlock leaves open. Some system calls are refused, and the broker decides others.

The broker runs outside the sandbox, but with no capabilities.
"""

import contextlib
import errno
import os
import resource
import select
import socket
import threading

from kernelopt.engine.processes.supervisor import linux, ruleset, seccomp, tree
from kernelopt.engine.processes.supervisor.files import Files
from kernelopt.engine.processes.supervisor.ruleset import Policy
from kernelopt.engine.processes.supervisor.seccomp import NOTIFY, Call, fail_with
from kernelopt.engine.processes.supervisor.sockets import Sockets

_INT = 0xFFFFFFFF
_REFUSED = {
    # These would get round the other rules. Programs fall back as they do on an old kernel.
    errno.ENOSYS: "io_uring_setup io_uring_enter io_uring_register openat2 fchmodat2",
    # Landlock does not govern a file's attributes, which include its access control list.
    errno.ENOTSUP: "setxattr lsetxattr fsetxattr setxattrat file_setattr "
    "removexattr lremovexattr fremovexattr removexattrat",
    # An owner never changes, but tar fails as root if it is told so.
    0: "chown lchown fchown fchownat",
    # Nor does Landlock govern keyrings, the kernel's log, or other programs' System V objects.
    errno.EPERM: "add_key request_key keyctl syslog bpf "
    "perf_event_open shmat shmctl msgsnd msgrcv msgctl mq_open mq_unlink",
}
_BROKERED = "socket socketpair bind listen connect chmod fchmod fchmodat"
_FLAGS_OF_SEND = {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}
_FLAGS_OF_OPEN = {"open": 1, "openat": 2}


class Broker:
    def __init__(self, policy: Policy) -> None:
        linux.drop_privileges()
        self._policy = policy
        self._files = Files(policy)
        self._sockets = Sockets(self._files)
        self._filter = _build_filter(policy, sees_reads=bool(self._files.hidden_files))
        self._receiver, self._sender = socket.socketpair()

    def confine(self) -> None:
        """Confine the calling process. Call this in the worker's, between fork and exec."""
        try:
            _bound_processes(self._policy.max_processes)
            ruleset.restrict(self._policy)
            listener = self._filter.load()
        except OSError as error:  # subprocess would drop the cause
            print(f"cannot confine the worker: {error}", flush=True)
            os._exit(1)
        socket.send_fds(self._sender, [b"\n"], [listener])
        os.close(listener)

    def start(self) -> None:
        """Answer the worker's calls from now on. Without an answer they wait, or fail."""
        self._sender.close()
        for listener in socket.recv_fds(self._receiver, 1, 1)[1]:
            threading.Thread(target=self._serve, args=(listener,), daemon=True).start()

    def find_excess(self) -> str | None:
        """Return the message for a limit that the worker has passed."""
        file_bytes = sum(status.st_blocks * 512 for _, status in self._files.list_shared_memory())
        limits = (self._policy.max_processes, self._policy.max_bytes)
        return tree.find_excess(tree.descendants(os.getpid()), *limits, file_bytes)

    def close(self) -> None:
        for path, _ in self._files.list_shared_memory():
            path.unlink(missing_ok=True)

    def _serve(self, listener: int) -> None:
        calls = select.poll()
        calls.register(listener, select.POLLIN)
        while not calls.poll()[0][1] & select.POLLHUP:
            with contextlib.suppress(FileNotFoundError, InterruptedError):  # it was withdrawn
                call = Call(listener)
                if self._filter.names[call.number] == "connect":  # it may wait for the server
                    threading.Thread(target=self._answer, args=(call,), daemon=True).start()
                else:
                    self._answer(call)

    def _answer(self, call: Call) -> None:
        try:
            result = self._decide(call)
        except OSError as error:
            result = -(error.errno or errno.EINVAL)
        except (ValueError, OverflowError):
            result = -errno.EINVAL
        call.answer(result)

    def _decide(self, call: Call) -> int | None:
        files, locate, read = self._files, call.locate, call.read_path
        match self._filter.names[call.number], call.arguments:
            case "openat", [folder, path, flags, *_]:
                return files.open(call, path, flags, folder)
            case "open", [path, flags, *_]:
                return files.open(call, path, flags)
            case "socket" | "socketpair" as name, _:
                return self._sockets.create(call, is_pair=name == "socketpair")
            case "connect", _:
                return self._sockets.connect(call)
            case "bind" | "listen", _:
                self._sockets.release(call)
                return None
            case "chmod", [path, mode, *_]:
                return files.chmod(locate(read(path)), mode)
            case "fchmod", [descriptor, mode, *_]:
                return files.chmod(locate("", descriptor), mode)
            case "fchmodat", [folder, path, mode, *_]:
                return files.chmod(locate(read(path), folder), mode)
            case "rename", [old, new, *_]:
                return files.rename(locate(read(old)), locate(read(new)))
            case "renameat", [old_folder, old, new_folder, new, *_]:
                return files.rename(locate(read(old), old_folder), locate(read(new), new_folder))
        return -errno.ENOSYS


def _bound_processes(limit: int) -> None:
    """Bound a fork bomb between samples, for any user but root."""
    running = sum(process.threads for process in tree.processes() if process.uid == os.getuid())
    bound, ceiling = running + 2 * limit, resource.getrlimit(resource.RLIMIT_NPROC)[1]
    if ceiling == resource.RLIM_INFINITY or ceiling > bound:
        resource.setrlimit(resource.RLIMIT_NPROC, (bound, bound))


def _build_filter(policy: Policy, *, sees_reads: bool) -> seccomp.Filter:
    rules, refuse = seccomp.Filter(), fail_with(errno.EACCES)
    for code, names in _REFUSED.items():
        for name in names.split():
            rules.add(fail_with(code), name)
    for name in _BROKERED.split():
        rules.add(NOTIFY, name)
    # TCP Fast Open connects without `connect`, and a shared port takes another server's clients.
    for name, index in _FLAGS_OF_SEND.items():
        rules.add(refuse, name, (index, socket.MSG_FASTOPEN, socket.MSG_FASTOPEN))
    rules.add(refuse, "setsockopt", (1, _INT, socket.SOL_SOCKET), (2, _INT, socket.SO_REUSEPORT))
    mask = os.O_ACCMODE | os.O_TRUNC
    for name, index in _FLAGS_OF_OPEN.items():
        for mode in (os.O_WRONLY, os.O_RDWR):
            rules.add(NOTIFY, name, (index, os.O_ACCMODE, mode))
        # Each call to the broker takes time, and most are reads. shm_open gives O_NOFOLLOW.
        marker = 0 if sees_reads else os.O_NOFOLLOW
        rules.add(NOTIFY, name, (index, mask | marker, os.O_RDONLY | marker))
        # An older Landlock lets these truncate a file that cannot be written.
        for mode in (os.O_RDONLY, os.O_ACCMODE):
            rules.add(refuse, name, (index, mask, mode | os.O_TRUNC))
    if policy.abi < ruleset.ABI_TRUNCATE:
        rules.add(refuse, "truncate")
    if policy.abi < ruleset.ABI_RENAME:
        rules.add(NOTIFY, "rename")
        rules.add(NOTIFY, "renameat")
    return rules
