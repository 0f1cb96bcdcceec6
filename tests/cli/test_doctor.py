import json
import threading
import venv
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from kernelopt.cli import main
from kernelopt.cli.doctor import checks
from kernelopt.engine.core.types import Host
from tests.support.local_repo import CONFIG, LocalRepo
from tests.support.sandboxed import needs_bubblewrap


@pytest.fixture
def doctor(tmp_path, monkeypatch, capsys):
    for name in ("GITHUB_TOKEN", "KERNELOPT_APP_ID", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)

    def run(*flags):
        code = main(["doctor", "--json", "--repo", str(tmp_path / "repo"), *flags])
        checks = json.loads(capsys.readouterr().out)["checks"]
        assert all(check["fix"] for check in checks if check["status"] != "ok")
        return code, {check["name"]: check for check in checks}

    return run


@needs_bubblewrap
def test_this_machine_passes_inside_the_sandbox(doctor):
    code, checks = doctor()
    assert code == 0
    assert checks["sandbox"]["detail"] == "bubblewrap"
    assert {checks[name]["status"] for name in ("torch", "triton", "compiler")} == {"ok"}
    assert "GITHUB_TOKEN" in checks["github"]["fix"]


@pytest.mark.parametrize(
    "source, status", [("def build(): ...", "ok"), ("class Net: ...", "failed")]
)
def test_a_listed_factory_must_be_defined(tmp_path, source, status):
    repo = LocalRepo(tmp_path / "repo")
    repo.write({CONFIG: "targets:\n  - model: net.py:build\n", "net.py": source})
    assert [finding.status for finding in checks.check_repository(repo.path)] == ["ok", status]


def test_the_users_interpreter_and_config_are_what_is_checked(doctor, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "env", symlinks=True)
    next(tmp_path.glob("env/lib/*/site-packages")).joinpath("torch.py").write_text(
        "__version__ = '2.9.1'"
    )
    LocalRepo(tmp_path / "repo").write({CONFIG: "budgte: 1m"})
    code, checks = doctor("--python", str(tmp_path / "env/bin/python"), "--sandbox", "none")
    assert code == 3
    assert "pip install 'torch>=2.11'" in checks["torch"]["fix"]
    assert checks["triton"]["detail"] == "No module named 'triton'"
    assert "kernelopt.yml:1" in checks["config"]["detail"]


def test_a_git_that_cannot_take_the_token_fails(tmp_path, monkeypatch):
    (tmp_path / "git").write_text("#!/bin/sh\necho git version 2.30.2")
    (tmp_path / "git").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    [finding] = checks.check_repository(tmp_path)
    assert (finding.status, finding.fix) == ("failed", "install git 2.31 or newer")


@pytest.mark.parametrize(
    ("answer", "status", "fix"),
    [
        ((True, "NVIDIA A10", "86"), "ok", ""),
        ((True, "Tesla T4", "75"), "failed", "sm_80"),
        (
            (False, "The NVIDIA driver on your system is too old (found 12040).", ""),
            "failed",
            "580",
        ),
        ((False, "Torch not compiled with CUDA enabled", ""), "failed", "CUDA build"),
    ],
)
def test_a_gpu_that_cannot_be_used_fails(monkeypatch, answer, status, fix):
    monkeypatch.setattr(checks.gpus, "is_expected", lambda: True)
    finding = checks._check_gpu(Host(), *answer)
    assert finding.status == status and fix in finding.fix


def test_a_program_that_is_not_python(doctor):
    code, checks = doctor("--python", "false", "--sandbox", "none")
    assert (code, checks["python"]["detail"]) == (3, "the interpreter ended with status 1")


class KnowsOneToken(BaseHTTPRequestHandler):
    def do_GET(self):
        known = self.headers["Authorization"] == "Bearer right-token"
        exists = self.path in ("/api/user", "/api/models")
        self.send_response(404 if not exists else 200 if known else 401)
        self.end_headers()


@pytest.fixture(scope="module")
def url():
    with HTTPServer(("127.0.0.1", 0), KnowsOneToken) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("path", "token", "github_fix", "llm_fix"),
    [
        ("/api", "right-token", "", ""),
        ("/api", "wrong-token", "GITHUB_TOKEN", "OPENAI_API_KEY"),
        ("/typo", "right-token", "GITHUB_API_URL", "OPENAI_BASE_URL"),
    ],
)
def test_a_wrong_token_is_told_from_a_wrong_address(url, path, token, github_fix, llm_fix):
    github = checks.check_github({"GITHUB_API_URL": url + path, "GITHUB_TOKEN": token})
    llm = checks.check_llm({"OPENAI_BASE_URL": url + path, "OPENAI_API_KEY": token})
    for finding, fix in ((github, github_fix), (llm, llm_fix)):
        assert fix in finding.fix and (finding.status == "ok") == (not fix)
        assert token not in str(finding)
