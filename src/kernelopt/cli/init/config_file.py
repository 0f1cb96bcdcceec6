"""Writes a first config, or adds a target to the one that is there."""

import os
from collections.abc import Sequence
from pathlib import Path

from kernelopt.cli import output
from kernelopt.engine.config import CONFIG_PATHS, editing
from kernelopt.engine.store.rundir import write_atomically

_TEMPLATE = """\
# What kernelopt optimizes. `kernelopt init -- COMMAND` tries another command, and adds it here.
targets:
{entries}
# Triton kernels may replace cuBLAS, cuDNN and attention calls too. `keep` leaves those alone.
library-calls: compete

# budget: 10m
# min-speedup: 1.03
"""


def create(root: Path, entries: Sequence[editing.Entry]) -> None:
    if name := _find(root):
        output.say(f"Kept {name}, which already exists.")
        return
    text = _TEMPLATE.format(entries="".join(map(editing.format_entry, entries)))
    write_atomically(root / CONFIG_PATHS[0], text.encode())
    output.say(f"Wrote {CONFIG_PATHS[0]}.")


def add(root: Path, entry: editing.Entry) -> None:
    if name := _find(root):
        file = (root / name).resolve()
        write_atomically(file, editing.add_target(file.read_bytes(), name, entry))
        output.say(f"Added the command to {name}.")
    else:
        create(root, [entry])


def _find(root: Path) -> str | None:
    return next((name for name in CONFIG_PATHS if os.path.lexists(root / name)), None)
