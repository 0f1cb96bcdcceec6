import errno
import fcntl
import json
import shutil
import signal
import socket
import subprocess
import sys
import threading
import uuid
import venv
from dataclasses import replace

import pytest

from kernelopt.engine.core import temporary
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes import sandbox
from kernelopt.engine.processes.sandbox import dotfiles, watchdog
from kernelopt.engine.processes.supervisor import ruleset
from tests.support.sandboxed import Script, needs_bubblewrap, needs_landlock, wait_until

BUBBLEWRAP, LANDLOCK = Host(sandbox="bubblewrap"), Host(sandbox="landlock")
PRINT_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"
SANDBOXES = [
    pytest.param(BUBBLEWRAP, marks=needs_bubblewrap, id="bubblewrap"),
    pytest.param(LANDLOCK, marks=needs_landlock, id="landlock"),
]
CONFINED = pytest.mark.parametrize("host", SANDBOXES)
ANY_HOST = pytest.mark.parametrize("host", [pytest.param(Host(), id="none"), *SANDBOXES])


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@ANY_HOST
def test_no_secret_is_inherited(script, host, monkeypatch):
    secrets = {
        "GITHUB_TOKEN": "planted",
        "INPUT_ANYTHING": "planted",
        "KERNELOPT_DATABASE_URL": "planted",
        "NVIDIA_API_KEY": "planted",
        "TORCH_HUB_TOKEN": "planted",
        "PGPASSWORD": "planted",
        "TRITON_REMOTE_CACHE": "redis://user:planted@cache",
        "CUDA_NOTE": "ghp_planted" + "0" * 30,
    }
    for name, value in {**secrets, "CUDA_VISIBLE_DEVICES": "1", "MAX_TOKENS": "8"}.items():
        monkeypatch.setenv(name, value)
    _, output = script.run(host, PRINT_ENVIRONMENT)
    inherited = json.loads(output)
    assert inherited.keys().isdisjoint(secrets)
    assert inherited["CUDA_VISIBLE_DEVICES"] == "1"
    assert ("MAX_TOKENS" in inherited) == (host.sandbox == "none")


@CONFINED
@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI is not installed")
def test_open_mpi_starts_without_a_network(script, host):
    start = "import ctypes; exit(ctypes.CDLL('libmpi.so.40', ctypes.RTLD_GLOBAL).MPI_Init(0, 0))"
    status, output = script.run(host, start)
    assert status == 0, output


@ANY_HOST
def test_a_missing_interpreter_is_bad_input(script, host):
    with pytest.raises(BadInput, match="/no/python"):
        script.start(Host("/no/python", sandbox=host.sandbox), "")


@ANY_HOST
def test_a_signal_is_told_from_an_exit(script, host):
    assert script.run(host, "raise SystemExit(7)")[0] == 7
    assert script.run(host, "import os; os.kill(os.getpid(), 15)")[0] == -signal.SIGTERM


def test_without_a_sandbox_nothing_runs_unless_none_is_named(script, monkeypatch, tmp_path):
    def old_kernel():
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(ruleset, "abi", old_kernel)
    with pytest.raises(CouldNotRun, match=r"`bubblewrap` package.*Linux 5\.13.*--sandbox none"):
        script.start(Host(sandbox="auto"), "")
    for host, fix in ((BUBBLEWRAP, "`bubblewrap` package"), (LANDLOCK, "Linux 5")):
        with pytest.raises(CouldNotRun, match=fix):
            sandbox.resolve(host)
    assert script.run(Host(sandbox="none"), "") == (0, "")


LOOKS_AROUND = """
import os, socket
from pathlib import Path

def holds_token(file):
    try:
        return {token!r}.encode() in Path(file).read_bytes()
    except OSError:
        return False

places = {{
    "environment": {token!r} in str(os.environ),
    "proc": any(holds_token(f"/proc/{{pid}}/environ") for pid in ("1", "self", {holder})),
    "git": holds_token(".git/config"),
    "home": holds_token({home_file!r}) or holds_token(Path.home() / ".netrc"),
    "server": socket.socket().connect_ex(("127.0.0.1", {port})) == 0,
}}
print(*[place for place, found in places.items() if found])
"""


@CONFINED
def test_a_model_finds_no_planted_token_and_no_server(script, host, tmp_path, monkeypatch):
    token, home = uuid.uuid4().hex, tmp_path / "home"
    for file in (home / ".netrc", script.checkout / ".git/config"):
        file.parent.mkdir()
        file.write_text(token)
    for name, value in {"HOME": home, "PYTHONPATH": home, "INNOCENT": token}.items():
        monkeypatch.setenv(name, str(value))
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"GITHUB_TOKEN": token}) as holder,
    ):
        port, home_file = server.getsockname()[1], str(home / ".netrc")
        code = LOOKS_AROUND.format(token=token, holder=holder.pid, home_file=home_file, port=port)
        assert script.run(host, code) == (0, "\n")
        # The same search does work where nothing stops it.
        assert script.run(Host(), code) == (0, "\nenvironment proc git home server\n")


@CONFINED
def test_only_scratch_is_written_and_its_socket_reaches_the_engine(script, host):
    code = """
import contextlib, os, socket, pathlib
print(os.listdir(os.environ["HOME"]))
for attempt in (lambda: open("new", "w"), lambda: open(__file__, "a"), lambda: os.remove(__file__)):
    with contextlib.suppress(OSError):
        print(attempt())
os.chdir(os.environ["SCRATCH"])
pathlib.Path("note").write_text("kept")
socket.socket(socket.AF_UNIX).connect("socket")
"""
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(str(script.scratch / "socket"))
        engine.listen()
        assert script.run(host, code) == (0, "[]\n")
    assert (script.scratch / "note").read_text() == "kept"


@CONFINED
def test_another_environment_works_with_its_packages_and_a_compiler(script, host, tmp_path):
    venv.create(tmp_path / "real", symlinks=True)
    (tmp_path / "env").symlink_to("real")
    (tmp_path / "real/pip.conf").touch()
    (tmp_path / "editable").mkdir()
    (tmp_path / "editable/theirs.py").touch()
    next(tmp_path.glob("real/lib/*/site-packages")).joinpath("a.pth").write_text(
        str(tmp_path / "editable")
    )
    code = """
import os, subprocess, sys, sysconfig, theirs
compiler = ["gcc", "-shared", "-xc", "-", "-oa.so", "-I" + sysconfig.get_path("include")]
subprocess.run(compiler, input=b"#include <Python.h>", check=True, cwd=os.environ["HOME"])
print(subprocess.run(["cat", sys.prefix + "/pip.conf"], capture_output=True).returncode)
"""
    assert script.run(replace(host, python=str(tmp_path / "env/bin/python")), code) == (0, "1\n")


def write_text(folder, names):
    for file in (folder / name for name in names):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("text")


LISTS_READABLE = """
import pathlib, sys
for name in {names!r}:
    file = pathlib.Path(name)
    try:
        print(name) if file.read_text() else None
    except OSError:
        assert file.name != ".env" or not file.is_file(), "load_dotenv() would raise"
"""


@CONFINED
def test_untracked_dotfiles_are_hidden_in_every_folder_shown(script, host, tmp_path, monkeypatch):
    tracked = ["net.py", ".project-root", ".github/kernelopt.yml", "conf/.defaults/a.yml"]
    write_text(script.checkout, tracked)
    subprocess.run("git init -q && git add -A", shell=True, cwd=script.checkout, check=True)
    venv.create(script.checkout / ".venv", symlinks=True)
    [packages] = script.checkout.glob(".venv/lib/*/site-packages")
    (packages / "a.pth").write_text(str(tmp_path / "editable"))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'extra'}:{script.checkout / '.deps/lib'}")
    shown = ["data.bin", ".deps/lib/a.py", "../extra/a.py", "../editable/a/b.py", f"{packages}/.a"]
    hidden = [".env", "a/b/.env", ".aws/credentials", ".github/token", ".deps/token", "prod.env"]
    hidden += ["../extra/.env", "../editable/a/.netrc", "../editable/a/.git/config"]
    write_text(script.checkout, shown + hidden)
    (script.checkout / ".env.local").symlink_to("prod.env")
    code = LISTS_READABLE.format(names=[*tracked, *shown, *hidden, ".env.local", ".git/config"])
    status, output = script.run(replace(host, python=f"{script.checkout}/.venv/bin/python"), code)
    assert (status, output.splitlines()) == (0, tracked + shown)


def test_an_exported_commit_keeps_its_dotfiles_and_too_many_are_refused(tmp_path):
    with temporary.folder() as export:
        (export / ".project-root").touch()
        assert dotfiles.find([export], []) == []
    (tmp_path / "node_modules" / "package").mkdir(parents=True)
    (tmp_path / "node_modules" / "package" / ".npmrc").touch()
    assert dotfiles.find([tmp_path], []) == [tmp_path / "node_modules"]
    for number in range(dotfiles.MAX_HIDDEN + 1):
        (tmp_path / f"._{number}").touch()
    with pytest.raises(CouldNotRun, match="over 1000 untracked dotfiles"):
        dotfiles.find([tmp_path], [])


@CONFINED
def test_data_loaders_and_a_process_group_on_localhost_work(script, host):
    code = """
import socket, torch, torch.distributed as dist
from torch.utils.data import DataLoader
print(sum(DataLoader(range(8), batch_size=2, num_workers=1)).tolist())
with socket.create_server(("localhost", 0)) as free:
    port = free.getsockname()[1]
dist.init_process_group("gloo", f"tcp://localhost:{port}", rank=0, world_size=1)
dist.all_reduce(total := torch.ones(1))
dist.destroy_process_group()
print(total.item())
"""
    status, output = script.run(host, code)
    assert status == 0 and "[12, 16]" in output and "1.0" in output.splitlines(), output


@CONFINED
@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("held = b'x' * (200 << 20)", "0.1 GiB of memory"),
        ("for _ in range(3): os.write(mkstemp(dir='/dev/shm')[0], bytes(40 << 20))", "of memory"),
        ("for _ in range(30): subprocess.Popen(['sleep', '30'])", "20 processes"),
    ],
    ids=["memory", "files in memory", "processes"],
)
def test_limits(script, host, code, limit):
    host = replace(host, memory_gb=0.1, processes=20)
    imports = "import os, subprocess, time; from tempfile import mkstemp"
    status, output = script.run(host, f"{imports}\n{code}\ntime.sleep(30)")
    assert status == -signal.SIGKILL
    assert limit in output.splitlines()[-1]


@needs_bubblewrap
def test_reserved_address_space_is_not_counted(script):
    code = "import mmap, time; held = mmap.mmap(-1, 1 << 40, mmap.MAP_PRIVATE, 0); time.sleep(0.6)"
    assert script.run(Host(sandbox="bubblewrap", memory_gb=0.1), code) == (0, "")


HOLDS_A_LOCK = """
import fcntl, os, time
if os.fork() == 0:
    os.setsid()
    lock = open(os.environ["SCRATCH"] + "/lock", "w")
    fcntl.flock(lock, fcntl.LOCK_EX)
    print("locked", flush=True)
time.sleep(30)
"""


@ANY_HOST
def test_it_outlives_the_thread_that_started_it_and_nothing_outlives_kill(script, host):
    started = []
    thread = threading.Thread(target=lambda: started.append(script.start(host, HOLDS_A_LOCK)))
    thread.start()
    thread.join()
    wait_until(lambda: "locked" in script.log.read_text())
    assert started[0].poll() is None
    started[0].kill()
    with (script.scratch / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


@ANY_HOST
def test_a_log_keeps_only_its_end(script, host):
    code = """
import os, time
for _ in range(40):
    print("x" * (1 << 20), flush=True)
while os.fstat(1).st_size > {limit}:
    time.sleep(0.01)
time.sleep(0.1)
print("the end")
"""
    status, output = script.run(host, code.format(limit=watchdog.MAX_LOG_BYTES))
    # A newline that is written during a cut may be lost, or land before the end that is kept.
    assert (status, "".join(output.split())[-7:]) == (0, "xtheend")


@pytest.mark.gpu
@needs_bubblewrap
def test_torch_compile_runs_on_the_gpu_inside(script):
    code = """
import torch
x = torch.randn(512, 512, device="cuda")
model = lambda x: (x @ x).softmax(-1) + 1
torch.testing.assert_close(torch.compile(model)(x), model(x))
print("ran on", x.device)
"""
    status, output = script.run(Host(sys.executable, sandbox="bubblewrap"), code, timeout_s=180)
    assert status == 0 and "ran on cuda" in output, output
