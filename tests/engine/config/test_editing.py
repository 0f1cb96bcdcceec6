import pytest

from kernelopt.engine import config
from kernelopt.engine.config import editing
from kernelopt.engine.core.errors import BadInput

COMMAND = "python train.py --prompt 'ü: #1' \"[x]\""
ENTRY = {"command": COMMAND, "paths": ["*.yaml"]}
LISTED = "# top\ntargets:  # why\n  # first\n  - model: a.py  # a\n\n# money\nbudget: 1m\n"


@pytest.mark.parametrize(
    "content",
    [
        *(LISTED.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        LISTED.replace("\n", "\r\n").encode(),
        b"",
        b"# only a comment",
        b"---\nbudget: 1m",
        b"{budget: 1m}",
        b"targets:\n  # - model: a.py\nbudget: 1m\n",
        b"targets: # none yet",
        b"targets: null\n",
        b"targets: []\n",
        b"targets: [model: a.py]\n",
        b"targets: [\n  {model: a.py},\n]\n",
        b"targets:\n- model: a.py\n  train: true\nbudget: 1m",
        b"targets:\n    -   command: >\n            python\n            a.py\nbudget: 1m\n",
        b"targets:\n  -\n    model: a.py\n    train:\n",
        b"x-a: &a {model: a.py}\ntargets:\n  - *a\n",
    ],
)
def test_a_target_is_added_last_and_every_other_character_stays(content):
    edited = editing.add_target(content, "kernelopt.yml", ENTRY)

    *others, added = config.parse(edited, "kernelopt.yml").targets
    assert (added.commands, added.paths) == ((COMMAND,), ("*.yaml",))
    assert tuple(others) == config.parse(content, "kernelopt.yml").targets
    remaining = iter(edited)
    assert all(byte in remaining for byte in content.replace(b"null", b""))
    assert edited.count(b"\r\n") in (0, edited.count(b"\n"))


def test_a_comment_stays_with_the_key_below_it():
    edited = editing.add_target(LISTED.encode(), "kernelopt.yml", {"command": "ls"})
    assert edited.decode() == LISTED.replace("# a\n", "# a\n  - command: ls\n")


def test_what_cannot_be_edited_safely_is_refused_with_the_lines_to_add():
    with pytest.raises(BadInput, match="- command: ls"):
        editing.add_target(b"<<: {targets: [model: a.py]}\n", "kernelopt.yml", {"command": "ls"})
