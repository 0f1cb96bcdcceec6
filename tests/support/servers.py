"""What all the servers that tests start have in common. They listen on loopback only."""

import contextlib
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import pytest
from werkzeug.serving import WSGIRequestHandler, make_server

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"


def installed(*patterns):
    """The first file in .tools/ that matches, or else the test skips."""
    for pattern in patterns:
        for path in TOOLS.glob(pattern):
            return path
    pytest.skip(f"{Path(patterns[0]).name} is not installed: run scripts/install-test-tools.sh")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, timeout_s=90):
    """The condition's first true value. A refused connection counts as false."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.2)
    raise TimeoutError(f"waited {timeout_s} s for {what}")


def unprivileged():
    """Keywords for `subprocess`. Gitea and Postgres refuse to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@contextlib.contextmanager
def server_folder(name):
    """A temporary folder that `unprivileged` processes own. pytest's own are closed to them."""
    with tempfile.TemporaryDirectory(prefix=f"{name}-", ignore_cleanup_errors=True) as folder:
        if account := unprivileged():
            shutil.chown(folder, account["user"], account["group"])
        yield Path(folder)


@contextlib.contextmanager
def running(command, log, stop=signal.SIGKILL, **options):
    """A process group that is gone afterwards."""
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            **options,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, stop)
        process.wait()


class _Quiet(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextlib.contextmanager
def serving(app):
    """The URL of a WSGI app that runs in a thread."""
    server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=_Quiet)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()
