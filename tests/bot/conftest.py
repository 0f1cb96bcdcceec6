import os

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from kernelopt.bot.github import api
from kernelopt.bot.pipeline import watch
from kernelopt.engine.core import redaction
from tests.support import fake_github, seeds, standin
from tests.support import gitea as gitea_server
from tests.support.bot import Bot
from tests.support.project import Project


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    """One Gitea serves all the tests that need one."""
    for item in items:
        if "gitea" in item.fixturenames and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("gitea"))


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """Nothing of the machine's own GitHub settings gets in, and waits are short."""
    for name in os.environ.keys() - {"KERNELOPT_TEST_NO_SKIPS", seeds.VARIABLE}:
        if name.startswith(("GITHUB_", "KERNELOPT_", "OPENAI_", "RUNNER_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv(standin.HURRY, "1")
    monkeypatch.setattr(redaction, "_registered", set())  # or each test's token would stay
    monkeypatch.setattr(api, "FIRST_BACKOFF_S", 0.01)
    monkeypatch.setattr(watch, "POLL_S", 0.1)


@pytest.fixture(scope="session")
def gitea():
    with gitea_server.start() as server, gitea_server.checked_against_the_spec(server):
        yield server


@pytest.fixture
def on_gitea(gitea, tmp_path):
    yield Project(gitea, tmp_path).start()
    assert not gitea.faults


@pytest.fixture
def fake(tmp_path):
    with fake_github.start(tmp_path / "github") as server:
        yield server
    assert not server.faults


@pytest.fixture
def project(fake, tmp_path):
    return Project(fake, tmp_path).start()


@pytest.fixture
def bot(project, tmp_path):
    return Bot(project, tmp_path)


@pytest.fixture
def repo(fake, project):
    return fake.repositories[project.repository]


@pytest.fixture
def as_app(fake, bot, tmp_path):
    key = rsa.generate_private_key(65537, 2048)
    fake.app_public_key = key.public_key()
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    (tmp_path / "app.pem").write_bytes(key.private_bytes(*pem, serialization.NoEncryption()))
    del bot.environment["GITHUB_TOKEN"]
    bot.environment["KERNELOPT_APP_ID"] = fake_github.APP_ID
    bot.environment["KERNELOPT_APP_KEY_FILE"] = str(tmp_path / "app.pem")
