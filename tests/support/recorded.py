"""A run that found a speedup on a real GPU, and the source files that it measured."""

from dataclasses import replace
from pathlib import Path

from kernelopt.engine.core.types import GATES_VERSION
from kernelopt.engine.store.rundir import RunDirectory

_FOLDER = Path(__file__).parents[1] / "recorded"
_RUN = RunDirectory(_FOLDER / "run")

patch = _RUN.read_patch


def result():
    """As if today's gates had passed it."""
    return replace(_RUN.read_result(), gates_version=GATES_VERSION)


def source():
    return {path.name: path.read_bytes() for path in (_FOLDER / "source").glob("*.py")}
