"""What a follow-up's description says of its files."""

from dataclasses import replace

from kernelopt.engine import report
from kernelopt.engine.backends.inductor import patch
from kernelopt.engine.replacements import changes
from kernelopt.engine.store.checkout import Checkout
from tests.support import recorded
from tests.support.folders import NET, capture, commit, winner

SETUP = b'from setuptools import setup\n\nsetup(name="net", py_modules=["net"])\n'


def follow_up(root, setup):
    commit(root, {"net.py": b"import torch\n", "setup.py": setup})
    return Checkout(root).patched(patch.build(Checkout(root), NET, capture("a"), [winner("a")]))


def test_every_file_has_a_role_and_is_named_in_the_description(tmp_path):
    checkout = follow_up(tmp_path, SETUP)
    files = changes.summarize(checkout)
    roles = {each.role: each.path for each in files}
    assert roles.pop("data").startswith("kernelopt_replacements/targets/")
    assert roles == {
        "activation": "net.py",
        "build": "setup.py",
        "kernels": "kernelopt_replacements/kernels/",
        "runtime": "kernelopt_replacements/",
    }
    assert sum(each.count for each in files) == len(checkout.patch)
    text = report.render(replace(recorded.result(), files=files))
    assert all(each.path in text for each in files) and "KERNELOPT_DISABLE=1" in text
    assert not [*changes.list_notes(checkout)]


def test_a_build_that_could_not_be_extended_gets_a_note(tmp_path):
    [note] = changes.list_notes(follow_up(tmp_path, b"setup(**settings)\n"))
    assert "kernelopt_replacements" in note
