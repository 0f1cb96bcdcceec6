"""A run that found a speedup on a real GPU, and the source files that it measured."""

from pathlib import Path

from kernelopt.engine.rundir import RunDirectory

_FOLDER = Path(__file__).parents[1] / "recorded"
_RUN = RunDirectory(_FOLDER / "run")

result = _RUN.read_result
patch = _RUN.read_patch


def source():
    return {path.name: path.read_bytes() for path in (_FOLDER / "source").glob("*.py")}
