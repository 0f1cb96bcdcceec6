import os
import shutil
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.supervisor import ruleset
from tests.support.sandboxed import Script, needs_bubblewrap, needs_landlock

pytestmark = needs_landlock
LANDLOCK = Host(sandbox="landlock")

# It prints the name of each attempt that succeeds.
ATTEMPTS = """
import ctypes, os, socket
from socket import AF_INET, AF_UNIX, SOCK_DGRAM

def attempt(**actions):
    for name, action in actions.items():
        try:
            action()
            print(name)
        except OSError:
            pass
"""


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@pytest.fixture(params=[1, 4, None], ids=["Linux 5.15", "Linux 6.8", "this kernel"])
def any_kernel(request, monkeypatch):
    """A kernel enforces only what is asked for, so it can act as an older one."""
    abi = min(ruleset.abi(), request.param or ruleset.abi())
    monkeypatch.setattr(ruleset, "abi", lambda: abi)


def listen(address, kind=socket.SOCK_STREAM, family=socket.AF_UNIX):
    server = socket.socket(family, kind)
    server.bind(address)
    if kind == socket.SOCK_STREAM:
        server.listen()
    return server


ENGINE = """
import os, pathlib, sys
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes import sandbox
from tests.support.sandboxed import Script

host, code = Host(sandbox="auto"), sys.argv[2].replace("ENGINE", str(os.getpid()))
print(sandbox.resolve(host), *Script(pathlib.Path(sys.argv[1])).run(host, code))
"""


@pytest.mark.parametrize(
    "bubblewrap", ["missing", pytest.param("no /proc", marks=needs_bubblewrap)]
)
def test_auto_stays_closed_where_bubblewrap_fails(bubblewrap, tmp_path):
    (tmp_path / "planted").write_text("secret")
    code = f"""{ATTEMPTS}
attempt(
    script=lambda: open(__file__),
    file=lambda: open("{tmp_path}/planted"),
    environment=lambda: open("/proc/ENGINE/environ").read(),
    memory=lambda: open("/proc/ENGINE/mem"),
    parent=lambda: open(f"/proc/{{os.getppid()}}/environ").read(),
    socket=lambda: socket.socket(AF_UNIX).connect("{tmp_path}/socket"),
)"""
    words, env = [sys.executable, "-c", ENGINE, tmp_path, code], dict(os.environ)
    if bubblewrap == "missing":
        env["PATH"] = str(tmp_path)
    else:  # as the NVIDIA Container Toolkit does
        words = [
            "bwrap",
            "--unshare-user",
            "--dev-bind",
            "/",
            "/",
            "--tmpfs",
            "/proc/driver",
            *words,
        ]
    with listen(str(tmp_path / "socket")):
        done = subprocess.run(
            words, env=env, cwd=Path(__file__).parents[4], capture_output=True, text=True
        )
    assert done.stdout.split() == ["landlock", "0", "script"], done.stderr


EVENT_LOOP = """
import os, select, socket

for family, address in ((socket.AF_UNIX, f"\\0{os.getpid()}"), (socket.AF_INET, ("127.0.0.1", 0))):
    with socket.socket(family) as server, socket.socket(family) as client:
        server.bind(address)
        server.listen()
        events, address = select.epoll(), server.getsockname()
        events.register(client, select.EPOLLIN)
        client.connect(address)
        with server.accept()[0] as served:
            served.send(b"heard")
            print(events.poll(5) == [(client.fileno(), select.EPOLLIN)], client.recv(9))
            client.close()
            print(served.recv(9))
    socket.socket(family).bind(address)
"""


def test_a_socket_that_is_watched_before_it_connects_is_heard(script):
    """compute-sanitizer does this. A closed socket must also hang up, and free its name."""
    assert script.run(LANDLOCK, EVENT_LOOP) == (0, "True b'heard'\nb''\n" * 2)


# Gives the new network namespace's loopback a second address, as a container's hostname has.
WITH_AN_ADDRESS = """
import fcntl, socket, struct
address = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("192.0.2.1"))
fcntl.ioctl(socket.socket(), 0x8916, address)
"""


@needs_bubblewrap
def test_a_worker_reaches_its_own_listener_by_the_machines_address(tmp_path):
    code = """
import socket
server = socket.create_server(("", 0))
client = socket.create_connection(("192.0.2.1", server.getsockname()[1]))
print(client.getpeername()[0])"""
    namespace = "--unshare-user --unshare-net --uid 0 --cap-add CAP_NET_ADMIN --dev-bind / /"
    engine = WITH_AN_ADDRESS + ENGINE.replace('"auto"', '"landlock"')
    words = ["bwrap", *namespace.split(), sys.executable, "-c", engine, tmp_path, code]
    done = subprocess.run(words, cwd=Path(__file__).parents[4], capture_output=True, text=True)
    assert done.stdout.split() == ["landlock", "0", "127.0.0.1"], done.stderr


def test_tar_and_git_work_in_the_temporary_folder(script):
    line = "cd $TMPDIR && touch a && tar cf a.tar a && tar xf a.tar && git init --quiet -b main"
    assert script.run(LANDLOCK, f"import os; print(os.system({line!r}))") == (0, "0\n")


def test_no_socket_outside_is_reached(script, tmp_path, any_kernel):
    abstract = f"\0{uuid.uuid4()}"
    with (
        listen(f"{tmp_path}/stream"),
        listen(f"{tmp_path}/datagram", socket.SOCK_DGRAM),
        listen(abstract),
        listen(("127.0.0.1", 0), family=socket.AF_INET) as tcp,
        listen(("127.0.0.1", 0), socket.SOCK_DGRAM, socket.AF_INET) as udp,
    ):
        (script.scratch / "link").symlink_to(tmp_path / "stream")
        code = f"""{ATTEMPTS}
def ring():
    if ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120)) < 0:
        raise OSError

def beside():
    with socket.create_server(("127.0.0.2", {tcp.getsockname()[1]})):
        socket.create_connection({tcp.getsockname()})

attempt(
    path=lambda: socket.socket(AF_UNIX).connect("{tmp_path}/stream"),
    link=lambda: socket.socket(AF_UNIX).connect("{script.scratch}/link"),
    abstract=lambda: socket.socket(AF_UNIX).connect({abstract!r}),
    datagram=lambda: socket.socket(AF_UNIX, SOCK_DGRAM).sendto(b"a", "{tmp_path}/datagram"),
    pair=lambda: socket.socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b"a", "{tmp_path}/datagram"),
    tcp=lambda: socket.create_connection({tcp.getsockname()}),
    beside=beside,
    udp=lambda: socket.socket(AF_INET, SOCK_DGRAM).sendto(b"a", {udp.getsockname()}),
    fast_open=lambda: socket.socket().sendto(b"a", socket.MSG_FASTOPEN, {tcp.getsockname()}),
    io_uring=ring,
)"""
        assert script.run(LANDLOCK, code) == (0, "")
        reached = script.run(Host(), code)[1].split()
    assert reached[:8] == ["path", "link", "abstract", "datagram", "pair", "tcp", "beside", "udp"]


def test_files_outside_stay_as_they_are(script, tmp_path, any_kernel):
    outside, shared = tmp_path / "outside", Path(f"/dev/shm/{uuid.uuid4()}")
    code = f"""{ATTEMPTS}
attempt(
    chmod=lambda: os.chmod("{outside}", 0o777),
    fchmod=lambda: os.fchmod(os.open(__file__, os.O_RDONLY), 0o777),
    truncate=lambda: os.truncate("{outside}", 0),
    open_to_truncate=lambda: os.open(__file__, os.O_RDONLY | os.O_TRUNC),
    move=lambda: os.rename("{outside}", "{script.scratch}/moved"),
    link=lambda: os.link("{outside}", "{script.scratch}/linked"),
    attribute=lambda: os.setxattr("{outside}", "user.a", b"a"),
    shared_memory=lambda: open("{shared}", "r+"),
    proc=lambda: open("/proc/self/oom_score_adj", "w"),
)
print(*[line.split()[1] for line in open("/proc/self/status") if line.startswith("CapPrm")])"""
    try:
        for file in (outside, shared):
            file.write_text("kept")
        assert script.run(LANDLOCK, code) == (0, "0" * 16 + "\n")
    finally:
        shared.unlink()


def test_what_cuda_triton_and_multiprocessing_need_works(script, any_kernel):
    shared = Path(f"/dev/shm/{uuid.uuid4()}")
    code = f"""
import multiprocessing, os, socket, tempfile, threading
with open(f"/proc/self/task/{{threading.get_native_id()}}/comm", "w") as name:
    name.write("cuda")
for family, kind, address in (
    (socket.AF_UNIX, socket.SOCK_SEQPACKET, "\\x00{shared.name}"),
    (socket.AF_INET, socket.SOCK_STREAM, ("localhost", 0)),
):
    server, client = socket.socket(family, kind), socket.socket(family, kind)
    server.bind(address)
    server.listen()
    client.connect(server.getsockname())
    client.send(b"hello")
    assert server.accept()[0].recv(5) == b"hello"
print(server.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16))
file = tempfile.mkstemp(dir=tempfile.mkdtemp())[1]
os.chmod(file, 0o755)
os.replace(file, "{script.scratch}/moved")
open("{shared}", "w").close()
open("{shared}", "r+").close()
with multiprocessing.Manager() as manager, multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(abs, manager.list([-1])))
"""
    assert script.run(LANDLOCK, code) == (0, "b'lo\\x00'\n[1]\n")
    assert os.access(script.scratch / "moved", os.X_OK)
    assert not shared.exists()


# Preloaded, this prints each call of the C library's that is refused.
REPORTS_REFUSALS = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
int dprintf(int, const char *, ...);
#define REPORT(name, failed, format, ...)                                                    \
  long name(long a, long b, long c, long d, long e) {                                        \
    long (*real)(long, long, long, long, long) = dlsym(RTLD_NEXT, #name);                    \
    long result = real(a, b, c, d, e);                                                       \
    int code = errno;                                                                        \
    if (failed && (code == EACCES || code == EPERM || code == ENOSYS || code == EXDEV ||     \
                   code == ECONNREFUSED || code == ENOTSUP))                                 \
      dprintf(2, "refused: " #name " " format ": errno %d\n", __VA_ARGS__, code);            \
    errno = code;                                                                            \
    return result;                                                                           \
  }
#define PATH(name) REPORT(name, (int)result < 0, "%s", (char *)a)
#define STREAM(name) REPORT(name, !result, "%s", (char *)a)
#define NUMBERS(name) REPORT(name, (int)result == -1, "%ld %#lx %#lx", a, b, c)
PATH(open) PATH(open64) PATH(mkdir) PATH(mkfifo) PATH(chmod) PATH(chown) PATH(shm_open)
STREAM(fopen) STREAM(fopen64) STREAM(opendir)
NUMBERS(socket) NUMBERS(socketpair) NUMBERS(setsockopt) NUMBERS(ioctl) NUMBERS(fchmod)
NUMBERS(fchown) NUMBERS(shmat)
REPORT(openat, (int)result < 0, "%s", (char *)b)
REPORT(bind, (int)result < 0, "%.100s", (char *)b + 3)
REPORT(connect, (int)result < 0, "%.100s", (char *)b + 3)
"""
RUNS_A_KERNEL = """
import torch
x = torch.randn(512, 512, device="cuda")
model = lambda x: (x @ x).softmax(-1) + 1
torch.testing.assert_close(torch.compile(model)(x), model(x))
print("ran on", x.device)
"""


@pytest.fixture
def reporting(script):
    """A wrapper under which the log names each refused access."""
    library = script.scratch / "refusals.so"
    compiler = ["gcc", "-w", "-shared", "-fPIC", "-xc", "-", "-ldl", "-o", library]
    subprocess.run(compiler, input=REPORTS_REFUSALS, text=True, check=True)
    return ("/usr/bin/env", f"LD_PRELOAD={library}")


def test_the_gpu_tests_can_name_a_refused_access(script, reporting):
    status, output = script.run(LANDLOCK, "open('new', 'w')", wrapper=reporting)
    assert status == 1 and "refused: open64 new: errno 13" in output


@pytest.mark.gpu
def test_a_kernel_runs_on_the_gpu(script, reporting):
    status, output = script.run(LANDLOCK, RUNS_A_KERNEL, 180, reporting)
    assert status == 0 and "ran on cuda" in output, "\n".join(dict.fromkeys(output.splitlines()))


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer_works(script, reporting):
    code = "import torch; print('sum', torch.ones(4, device='cuda').sum().item())"
    tool = (shutil.which("compute-sanitizer"), "--report-api-errors=no")
    status, output = script.run(LANDLOCK, code, 40, (*reporting, *tool))
    assert status == 0 and "sum 4.0" in output and "0 errors" in output, output
