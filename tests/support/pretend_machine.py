"""A Python whose workers have the pretend GPU from their start, as `kernelopt check` needs."""

import shlex
import sys
from pathlib import Path

from tests.support.cli import SOURCE

STARTUP = """
import runpy

when_imported = runpy.run_path({hook!r})["when_imported"]
when_imported("kernelopt.engine.worker.session", lambda: __import__("pretend_gpu"))
"""


def make_python(folder, python=sys.executable):
    folder.mkdir()
    startup = STARTUP.format(hook=str(SOURCE / "kernelopt/runtime/hook.py"))
    (folder / "sitecustomize.py").write_text(startup)
    (folder / "pretend_gpu.py").symlink_to(Path(__file__).with_name("pretend_gpu.py"))
    words = ["env", f"PYTHONPATH={folder}", str(Path(python).absolute())]
    (script := folder / "python").write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    script.chmod(0o755)
    return script
