"""Turns a plan's source into files under a folder's `kernels/`, and reads a plan back.

Every path here is relative to the folder. A file is named after its content, so that any two
follow-ups that write one path write the same bytes.
"""

import re
from dataclasses import dataclass

from kernelopt.engine.core import codec
from kernelopt.engine.core.plan import LaunchPlan
from kernelopt.engine.replacements import imports
from kernelopt.engine.replacements.imports import Reader
from kernelopt.engine.replacements.manifest import KERNELS, Entry, Launches

_PACKAGE = b'"""The Triton kernels. The files in ../targets say when and how each one runs."""\n'
# Format 1 put this above a plan's source. Its files stay where they are, beside `kernels/`.
_FORMAT_1_HEADER = re.compile(r'\A# flake8: noqa\r?\n"""[^"]*"""\s*')


@dataclass(frozen=True)
class StoredPlan:
    """This is a plan as a folder holds it."""

    file: str  # the module that has each step's kernel
    launches: Launches
    files: dict[str, bytes]  # that module, and all that it needs


def store(plan: LaunchPlan) -> StoredPlan:
    stem = re.sub(r"^kernelopt_(fused_)?_*|_\d+$", "", plan.steps[-1].kernel)
    file = f"{KERNELS}/{stem[:40]}_{codec.digest(plan.source)[:8]}.py"
    files = {file: plan.source.encode(), f"{KERNELS}/__init__.py": _PACKAGE}
    return StoredPlan(file, Launches.of(plan), files)


def read_plan(entry: Entry, read: Reader) -> LaunchPlan | None:
    """Return the entry's plan with its source, or None if a file is missing."""
    if (content := read(entry.file)) is None:
        return None
    return entry.plan.with_source(_FORMAT_1_HEADER.sub("", content.decode(errors="replace")))


def list_needed(entry: Entry, read: Reader) -> set[str]:
    """Return the files that the entry needs, whether they exist or not."""
    return imports.follow([entry.file], read)
