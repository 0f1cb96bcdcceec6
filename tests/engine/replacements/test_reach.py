from dataclasses import replace

import pytest

from kernelopt.engine.config import parse_model
from kernelopt.engine.replacements import reach
from kernelopt.engine.store.checkout import Checkout

TARGET = parse_model("zoo.py:build")


@pytest.mark.parametrize(
    ("zoo", "app", "target", "count"),
    [
        ("x = 1", "import net  \nzoo = 1", TARGET, 1),
        ("x = 1", "from lib import (\n    a,\n    zoo,\n)", TARGET, 0),
        ("x = 1", "from .zoo import Net", TARGET, 0),
        ("model = torch.compile(Net())", "", TARGET, 0),
        ("x = 1", "", replace(TARGET, activate_in="zoo.py"), 0),
    ],
)
def test_a_patch_that_nothing_would_activate_gets_a_note(tmp_path, zoo, app, target, count):
    (tmp_path / "zoo.py").write_text(zoo)
    (tmp_path / "app.py").write_text(app)
    checkout = Checkout(tmp_path).patched({"zoo.py": b"activated"})
    assert len([*reach.list_notes([target], checkout)]) == count
