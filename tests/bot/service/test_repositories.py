"""The file that `--repositories` names."""

from functools import partial

import pytest

from kernelopt.bot.service.repositories import find_host, load_repositories
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import DataFolder, Host


def test_each_repository_gets_its_own_interpreter_or_image(tmp_path):
    file = tmp_path / "repositories.yml"
    file.write_text("Acme/Vision: {python: /vision}\nacme/speech: {image: speech}\nacme/*:\n")
    default = Host(python="/default", sandbox="auto")

    host_for = partial(find_host, load_repositories(file, default))

    assert host_for("acme/vision") == Host(python="/vision", sandbox="auto")
    assert host_for("acme/speech") == Host(image="speech", sandbox="auto")
    assert (host_for("ACME/other"), host_for("someone/else")) == (default, None)


def test_a_repository_sees_its_own_data_and_the_workers(tmp_path):
    file, common = tmp_path / "repositories.yml", DataFolder("/srv/common")
    file.write_text(f"acme/vision: {{data: [images={tmp_path}]}}\nacme/*:\n")

    host_for = partial(find_host, load_repositories(file, Host(data=(common,))))

    assert host_for("acme/vision").data == (common, DataFolder(str(tmp_path), "images"))
    assert host_for("acme/speech").data == (common,)


@pytest.mark.parametrize(
    "text",
    [
        *("", "[a/b]", "acme:", "a/b: {pyton: x}", "a/b: {python: 3}", "{"),
        *("a/b: {data: /usr}", "a/b: {data: [/no/folder]}"),
    ],
)
def test_a_wrong_repositories_file_is_named(tmp_path, text):
    (tmp_path / "repositories.yml").write_text(text)

    with pytest.raises(BadInput, match=r"repositories\.yml"):
        load_repositories(tmp_path / "repositories.yml", Host())
