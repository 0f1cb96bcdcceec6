"""Runs the command line in a process of its own, as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support import seeds

SOURCE = Path(__file__).parents[2] / "src"
# This is `-m kernelopt` with the tests' seeds. Like `-m`, `-c` puts the current folder on the path.
SEEDED = ("-c", f"import runpy; runpy.run_path({seeds.__file__!r}, run_name='__main__')")


def start(*words, **options):
    return subprocess.Popen(
        [sys.executable, *SEEDED, *map(str, words), "--json"],
        env={**os.environ, "PYTHONPATH": str(SOURCE)},
        stdout=subprocess.PIPE,
        **options,
    )


def kernelopt(*words):
    """The exit code and the JSON that it printed, if any."""
    with start(*words) as process:
        output = process.stdout.read()
    return process.returncode, json.loads(output or "null")
