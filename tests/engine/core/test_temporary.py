import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from kernelopt.engine.core import temporary
from kernelopt.engine.processes.supervisor import tree
from tests.support.cli import SOURCE, start
from tests.support.sandboxed import wait_until

HOLDS_A_FOLDER = """
from kernelopt.engine.core import temporary
with temporary.folder() as folder:
    print(folder, flush=True)
    input()
"""


@pytest.fixture
def parent(monkeypatch):
    """Its path is short, or a workspace would go elsewhere."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        monkeypatch.setenv("TMPDIR", name)
        monkeypatch.setattr(tempfile, "tempdir", name)
        yield Path(name)


@pytest.mark.parametrize(
    "ending", [pytest.param(signal.SIGHUP, marks=pytest.mark.slow), signal.SIGKILL]
)
def test_a_killed_run_leaves_no_folder_and_no_process(tmp_path, parent, no_gpu, ending):
    (tmp_path / "net.py").write_text(
        "import subprocess, time\n"
        "child = subprocess.Popen(['sleep', '100'], start_new_session=True)\n"
        "open('child', 'w').write(str(child.pid))\n"
        "time.sleep(100)\n"
    )
    child = tmp_path / "child"
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    with start("optimize", "net.py", cwd=tmp_path) as run:
        signal.signal(signal.SIGHUP, inherited)
        wait_until(lambda: child.exists() and child.read_text(), 90)
        assert list(parent.glob("kernelopt-*"))
        run.send_signal(ending)
    wait_until(lambda: not list(parent.glob("kernelopt-*")))
    wait_until(lambda: not Path("/proc", child.read_text()).exists())


def test_only_an_abandoned_folder_is_removed_by_the_next_run(parent):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = {**os.environ, "PYTHONPATH": str(SOURCE)}
    (users := parent / "kernelopt-examples").mkdir(0o700)
    with subprocess.Popen([sys.executable, "-c", HOLDS_A_FOLDER], env=env, **pipes) as holder:
        held = Path(holder.stdout.readline().strip())
        with temporary.folder():
            assert held.exists()
        [janitor] = tree.descendants(holder.pid)
        os.kill(janitor.pid, signal.SIGKILL)
        holder.kill()
    assert held.exists()
    with temporary.folder():
        pass
    assert list(parent.iterdir()) == [users]
