import fcntl
import json
import signal
import socket
import subprocess
import sys
import threading
import uuid
import venv

import pytest

from kernelopt.engine import sandbox
from kernelopt.engine.errors import BadInput, CouldNotRun
from kernelopt.engine.types import Host
from tests.support.sandboxed import Script, needs_bubblewrap, wait_until

BUBBLEWRAP = Host(sandbox="bubblewrap")
PRINT_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"
EITHER = pytest.mark.parametrize(
    "host", [Host(), pytest.param(BUBBLEWRAP, marks=needs_bubblewrap)], ids=["none", "bubblewrap"]
)


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


@EITHER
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


@EITHER
def test_a_missing_interpreter_is_bad_input(script, host):
    with pytest.raises(BadInput, match="/no/python"):
        script.start(Host("/no/python", sandbox=host.sandbox), "")


@EITHER
def test_a_signal_is_told_from_an_exit(script, host):
    assert script.run(host, "raise SystemExit(7)")[0] == 7
    assert script.run(host, "import os; os.kill(os.getpid(), 15)")[0] == -signal.SIGTERM


def test_without_bubblewrap_only_auto_goes_on(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sandbox.resolve(Host(sandbox="auto")) == "none"
    with pytest.raises(CouldNotRun, match="install the `bubblewrap` package"):
        sandbox.resolve(BUBBLEWRAP)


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


@needs_bubblewrap
def test_a_model_finds_no_planted_token_and_no_server(script, tmp_path, monkeypatch):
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
        assert script.run(BUBBLEWRAP, code) == (0, "\n")
        # The same search does work where nothing stops it.
        assert script.run(Host(), code) == (0, "\nenvironment proc git home server\n")


@needs_bubblewrap
def test_only_scratch_is_written_and_its_socket_reaches_the_engine(script):
    code = """
import os, socket, pathlib
print(os.listdir(os.environ["HOME"]), os.access(".", os.W_OK), os.access("/usr", os.W_OK))
os.chdir(os.environ["SCRATCH"])
pathlib.Path("note").write_text("kept")
socket.socket(socket.AF_UNIX).connect("socket")
"""
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(str(script.scratch / "socket"))
        engine.listen()
        assert script.run(BUBBLEWRAP, code) == (0, "[] False False\n")
    assert (script.scratch / "note").read_text() == "kept"


@needs_bubblewrap
def test_another_environment_works_with_its_packages_and_a_compiler(script, tmp_path):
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
compiler = ["gcc", "-shared", "-xc", "-", "-o/tmp/a.so", "-I" + sysconfig.get_path("include")]
subprocess.run(compiler, input=b"#include <Python.h>", check=True)
print(os.path.exists(sys.prefix + "/pip.conf"))
"""
    host = Host(str(tmp_path / "env/bin/python"), sandbox="bubblewrap")
    assert script.run(host, code) == (0, "False\n")


@needs_bubblewrap
@pytest.mark.parametrize(
    ("code", "limit"),
    [
        ("held = b'x' * (200 << 20)", "0.1 GiB of memory"),
        ("for n in range(200): open(f'/tmp/{n}', 'wb').write(bytes(1 << 20))", "0.1 GiB of memory"),
        ("for _ in range(30): subprocess.Popen(['sleep', '30'])", "20 processes"),
    ],
    ids=["memory", "temporary files", "processes"],
)
def test_limits(script, code, limit):
    host = Host(sandbox="bubblewrap", memory_gb=0.1, processes=20)
    status, output = script.run(host, f"import subprocess, time\n{code}\ntime.sleep(30)")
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


@needs_bubblewrap
def test_it_outlives_the_thread_that_started_it_and_nothing_outlives_kill(script):
    started = []
    thread = threading.Thread(target=lambda: started.append(script.start(BUBBLEWRAP, HOLDS_A_LOCK)))
    thread.start()
    thread.join()
    wait_until(lambda: "locked" in script.log.read_text())
    assert started[0].poll() is None
    started[0].kill()
    with (script.scratch / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)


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
