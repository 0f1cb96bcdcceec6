import json
from pathlib import Path

import pytest

from kernelopt.engine.core import data_folders
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import DataFolder, Host
from kernelopt.engine.processes.sandbox import data
from tests.support.local_repo import LocalRepo
from tests.support.sandboxed import Script, needs_bubblewrap, needs_landlock

TRIES = """
import json

def attempt(path, mode):
    try:
        with open({folder!r} + path, mode) as file:
            return file.read() if mode == "r" else "written"
    except OSError:
        return ""

tries = [("/a.bin", "r"), ("/a.bin", "a"), ("/new", "w"), ("/.env", "r"), ("/../other", "r")]
print(json.dumps([attempt(*each) for each in tries]))
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "sets" / "split=train"
    folder.mkdir(parents=True)
    for name in ("a.bin", ".env", "../other"):
        (folder / name).write_text(name)
    return folder


@pytest.mark.parametrize(
    "sandbox",
    [
        pytest.param("bubblewrap", marks=needs_bubblewrap),
        pytest.param("landlock", marks=needs_landlock),
    ],
)
def test_a_sandbox_reads_the_folder_and_no_more(tmp_path, folder, sandbox):
    script, code = Script(tmp_path), TRIES.format(folder=str(folder))
    script.data = (folder,)
    assert json.loads(script.run(Host(sandbox=sandbox), code)[1]) == ["a.bin", "", "", "", ""]


@needs_bubblewrap
@pytest.mark.parametrize("imported", ["..", "."], ids=["around it", "itself"])
def test_withheld_data_is_hidden_even_on_the_import_path(tmp_path, folder, monkeypatch, imported):
    monkeypatch.setenv("PYTHONPATH", str((folder / imported).resolve()))
    script, code = Script(tmp_path), TRIES.format(folder=str(folder))
    host = Host(sandbox="bubblewrap")
    assert json.loads(script.run(host, code)[1])[0] == "a.bin"

    script.withheld = (folder,)
    script.log.unlink()

    assert json.loads(script.run(host, code)[1])[0] == ""


def test_a_link_that_a_branch_controls_is_refused(tmp_path, folder):
    repo = LocalRepo(tmp_path / "repo")
    (repo.path / "data").symlink_to(folder.parent)
    assert data.parse(str(repo.path / "data"), repo.path).place == "data"

    repo.repository.run("add", "data")

    for name in ("data", f"data/{folder.name}"):
        with pytest.raises(BadInput):
            data.parse(str(repo.path / name), repo.path)


def test_a_place_may_hold_an_equals_sign(folder):
    shown = DataFolder(str(folder), "sets/split=train")
    assert data.parse(data.spell(shown)) == shown


def test_a_folder_keeps_its_place_in_the_project_unless_one_is_given(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert data.parse(folder.name, tmp_path) == DataFolder(str(folder), "sets/split=train")
    assert data.parse(str(folder), tmp_path / "elsewhere") == DataFolder(str(folder))
    assert data.parse(f"./data/={folder}", tmp_path) == DataFolder(str(folder), "data")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "x=",
        "/",
        "~",
        "/dev/null",
        "~nobody-at-all",
        "{}/no",
        "={}",
        ".={}",
        "/x={}",
        "x/../..={}",
    ],
)
def test_what_is_no_folder_or_undoes_the_sandbox_is_refused(folder, text):
    with pytest.raises(BadInput):
        data.parse(text.format(folder))


def test_the_checkouts_own_files_win_and_none_of_its_links_is_written_through(folder, tmp_path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    (root / "data").mkdir(parents=True)
    outside.mkdir()
    (root / "data/a.bin").write_text("tracked")
    (root / "link").symlink_to(outside)
    (root / "loop").symlink_to("loop")
    places = ("data", "new/data", "link", "link/data", "loop/data", "data/a.bin/data", None)

    data_folders.link_into(root, [DataFolder(str(folder), place) for place in places])

    texts = [Path(root, name).read_text() for name in ("data/a.bin", "data/.env", "new/data/a.bin")]
    assert texts == ["tracked", ".env", "a.bin"]
    assert not any(outside.iterdir())


@pytest.mark.parametrize(
    ("error", "option"),
    [
        ("FileNotFoundError: [Errno 2] No such file or directory: 'train.bin'", "--data"),
        ("    assert checkpoint.is_file(), checkpoint\nAssertionError: model.pth", "--data"),
        ("huggingface_hub.errors.LocalEntryNotFoundError: Cannot find", "HF_HUB_CACHE"),
    ],
)
def test_a_missing_files_error_names_the_option(error, option):
    assert option in data.add_advice(error).removeprefix(error)


def test_other_errors_get_no_advice():
    assert data.add_advice("ValueError: bad shape") == "ValueError: bad shape"
