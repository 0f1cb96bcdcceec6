import os

import pytest

from kernelopt.bot.git.repository import Repository
from kernelopt.engine.core.errors import BadInput
from tests.support.local_repo import LocalRepo


@pytest.fixture
def repo(tmp_path):
    return LocalRepo(tmp_path / "repo")


@pytest.mark.parametrize("ref", ["nope", "--all", "", "main:a.py", "^main", "main..main"])
def test_an_unknown_ref_is_bad_input(repo, ref):
    repo.commit({"a.py": ""})
    with pytest.raises(BadInput, match="unknown ref"):
        repo.repository.resolve(ref)


def test_a_folder_inside_finds_the_repository(repo, tmp_path, monkeypatch):
    repo.commit({"src/a.py": ""})
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "elsewhere"))
    assert Repository.discover(repo.path / "src") == repo.repository
    with pytest.raises(BadInput, match="cannot use"):
        Repository.discover(tmp_path / "missing")


def test_a_shallow_clone_is_named_as_the_cause(repo, tmp_path):
    repo.change({"a": "1"}, {"a": "2"})
    repo.git("clone", "--depth=1", "--no-single-branch", f"file://{repo.path}", "../shallow")
    repo.commit({"a": "3"})
    repo.git("-C", "../shallow", "fetch", "--depth=1")
    with pytest.raises(BadInput, match="--unshallow"):
        Repository(tmp_path / "shallow").merge_base("origin/main", "origin/feature")


def test_an_export_holds_the_stored_bytes(repo):
    files = {"lf.py": b"a\n", "crlf.py": b"a\r\n", "id.py": b"$Format:%H$\n", "d ü/[x].py": b""}
    repo.commit(files)
    (repo.path / "link").symlink_to("lf.py")
    (repo.path / "lf.py").chmod(0o755)
    sha = repo.commit({".gitattributes": "lf.py export-ignore eol=crlf\nid.py export-subst\n"})
    repo.git("config", "core.autocrlf", "true")
    with repo.repository.export(sha) as root:
        assert {name: (root / name).read_bytes() for name in files} == files
        assert os.access(root / "lf.py", os.X_OK)
        assert str((root / "link").readlink()) == "lf.py"
        assert not (root / ".git").exists()
    assert not root.exists()


def test_an_export_includes_a_submodule_that_is_checked_out(repo):
    LocalRepo(repo.path / "vendor").commit({"layer.py": "x = 1"})
    with repo.repository.export(repo.commit({})) as root:
        assert (root / "vendor/layer.py").read_text() == "x = 1"


def test_an_export_refuses_a_path_that_leads_out(repo):
    inner = repo.git("rev-parse", repo.commit({"a.py": ""}) + "^{tree}")
    tree = repo.git("mktree", stdin=f"040000 tree {inner}\t..\n")
    sha = repo.git("commit-tree", "-m", "Odd", tree)
    with pytest.raises(BadInput, match="unsafe path"), repo.repository.export(sha):
        pass


def test_a_patch_is_committed_exactly_and_nothing_else_moves(repo):
    repo.write({"run.py": "old"})
    (repo.path / "run.py").chmod(0o755)
    parent = repo.commit({"gone.py": "", ".gitattributes": "* text=auto", ".gitignore": "new/"})
    repo.write({"staged.py": "", ".git/hooks/post-index-change": "#!/bin/sh\ntouch hooked"})
    repo.git("add", "staged.py")
    repo.git("config", "commit.gpgSign", "true")
    (repo.path / ".git/hooks/post-index-change").chmod(0o755)
    index = (repo.path / ".git/index").read_bytes()
    patch = {"run.py": b"new\r\n", "new/k ü.py": b"\x00", "gone.py": None}

    sha = repo.repository.commit_patch(parent, patch, "Speed up")

    assert {path: repo.repository.read(sha, path) for path in patch} == patch
    assert repo.repository.list_entries(sha)["run.py"].mode == "100755"
    assert len(repo.repository.diff(parent, sha)) == 3
    assert repo.git("log", "-1", "--format=%P %an %s", sha) == f"{parent} kernelopt[bot] Speed up"
    assert repo.repository.is_bot_commit(sha) and not repo.repository.is_bot_commit(parent)
    assert (repo.path / ".git/index").read_bytes() == index
    assert (repo.path / "run.py").read_text() == "old"
    assert not (repo.path / "hooked").exists()


@pytest.mark.parametrize("path", [".github/workflows/x.yml", "../x", "link", "link/x", "a.py/x"])
def test_a_patch_cannot_replace_what_is_not_its_own(repo, path):
    (repo.path / "link").symlink_to("a.py")
    parent = repo.commit({"a.py": ""})
    with pytest.raises(BadInput, match="patch"):
        repo.repository.commit_patch(parent, {path: b""}, "Speed up")
