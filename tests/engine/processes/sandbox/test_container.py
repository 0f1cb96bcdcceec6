import os
import socket
import sys

import pytest

from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes import sandbox
from tests.support import fake_docker
from tests.support.sandboxed import Script

HOST = Host(sys.executable, sandbox="auto", image=fake_docker.IMAGE, memory_gb=2, processes=99)


@pytest.fixture(autouse=True)
def daemon(monkeypatch, tmp_path):
    with fake_docker.running() as daemon:
        monkeypatch.setenv("DOCKER_HOST", daemon.url)
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        monkeypatch.delenv("DOCKER_TLS_VERIFY", raising=False)
        monkeypatch.delenv("DOCKER_CERT_PATH", raising=False)
        yield daemon


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


def test_the_container_is_confined_and_removed(daemon, script, monkeypatch):
    monkeypatch.setenv("NVIDIA_API_KEY", "planted")
    (script.checkout / ".git").mkdir()
    (script.checkout / ".env").write_text("planted")

    assert script.run(HOST, "print('out', flush=True); raise SystemExit('err')") == (
        1,
        "out\nerr\n",
    )

    (container,) = daemon.containers
    asked, limits = container.asked, container.asked["HostConfig"]
    assert "planted" not in str(asked) and not any(v.startswith("PATH=") for v in asked["Env"])
    assert asked["User"] == f"{os.getuid()}:{os.getgid()}"
    assert (limits["NetworkMode"], limits["CapDrop"]) == ("none", ["ALL"])
    assert limits["ReadonlyRootfs"] and limits["SecurityOpt"] == ["no-new-privileges"]
    assert (limits["Memory"], limits["PidsLimit"]) == (2 << 30, 99)
    assert {mount["Target"]: mount["ReadOnly"] for mount in limits["Mounts"]} == {
        str(script.checkout): True,
        str(script.scratch): False,
        str(script.log): False,
        str(script.checkout / ".env"): True,
    }
    assert limits["Mounts"][-1]["Source"] == os.devnull
    assert str(script.checkout / ".git") in limits["Tmpfs"]
    assert container.removed


def test_a_data_folder_is_mounted_read_only_without_its_dotfiles(daemon, script, tmp_path):
    folder = tmp_path / "data"
    script.data = (folder,)
    folder.mkdir()
    (folder / ".env").write_text("planted")
    script.run(HOST, "")
    mounts = {m["Target"]: m for m in daemon.containers[0].asked["HostConfig"]["Mounts"]}
    assert (mounts[str(folder)]["Source"], mounts[str(folder)]["ReadOnly"]) == (str(folder), True)
    assert mounts[str(folder / ".env")]["Source"] == os.devnull


def test_kill_ends_a_running_container_and_may_be_repeated(daemon, script):
    process = script.start(HOST, "import time; time.sleep(30)")
    assert process.poll() is None
    process.kill()
    process.kill()
    assert process.poll() == daemon.containers[0].process.poll() == -9


def test_a_container_that_cannot_start_is_not_left_behind(daemon, script):
    daemon.start_error = "could not select device driver"
    with pytest.raises(CouldNotRun, match=daemon.start_error):
        script.start(HOST, "")
    assert daemon.containers[0].removed


@pytest.mark.parametrize(
    ("host", "words"),
    [
        (Host(sandbox="docker", image="other:1"), "pull or build it"),
        (Host(sandbox="docker"), "needs an image"),
        (Host(sandbox="none", image=fake_docker.IMAGE), "needs the docker sandbox"),
    ],
)
def test_a_wrong_image_is_bad_input(script, host, words):
    with pytest.raises(BadInput, match=words):
        script.start(host, "")


def test_an_image_never_falls_back_to_the_hosts_packages(monkeypatch):
    assert sandbox.resolve(HOST) == "docker"
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{not_listening.getsockname()[1]}")
        with pytest.raises(CouldNotRun, match="cannot reach the Docker daemon"):
            sandbox.resolve(HOST)
