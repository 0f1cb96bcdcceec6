import subprocess

import pytest

from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.store.checkout import Checkout


def test_the_diff_and_the_laid_out_tree_hold_the_same_bytes(tmp_path):
    root = tmp_path / "repo"
    (root / "pkg").mkdir(parents=True)
    files = {"pkg/net.py": b"a\r\nb", "pkg/old.py": b"gone\n", "pkg/other.py": b"untouched\n"}
    for path, content in files.items():
        (root / path).write_bytes(content)
    changes = {"pkg/net.py": b"a\r\nnew\r\nb", "pkg/old.py": None, "pkg/new/x.py": b"x\n"}
    patched = Checkout(root).patched(changes)

    def contents(folder):
        return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.py")}

    expected = {path: content for path, content in (files | changes).items() if content}
    assert contents(patched.lay_out(tmp_path / "laid out")) == expected
    assert contents(root) == files
    subprocess.run(["git", "apply"], input=patched.diff(), cwd=root, check=True)
    assert contents(root) == expected


def test_nothing_outside_the_checkout_is_read_or_written(tmp_path):
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "repo").mkdir()
    (tmp_path / "repo" / "net.py").symlink_to(tmp_path / "secret")
    checkout = Checkout(tmp_path / "repo")
    for path in ("net.py", "../secret"):
        with pytest.raises(BadInput, match="out of the checkout"):
            checkout.read(path)
    for path in (".github/workflows/ci.yml", "../secret", "/etc/hosts", "a/.git/config"):
        with pytest.raises(BadInput, match="may not touch"):
            checkout.patched({path: b""})
