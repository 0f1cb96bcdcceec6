"""An engine that answers with a recorded run, for tests of all that comes before and after it.

A file in the measured commit says how it behaves. As a program, this is kernelopt's command line
with that engine swapped in:  python -m tests.support.standin serve --port 8000
"""

import gc
import importlib
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

from kernelopt import cli
from tests.support import recorded

SCRIPT = "standin.txt"
HURRY = "STANDIN_HURRY"  # a variable that shortens the service's waits
MAX_HANG_S = 60


def behaves(*words):
    """The file that makes it: `hang`, find `another` change, or end `kept`, `failed` and so on."""
    return {SCRIPT: " ".join(words)}


def write_run(directory, sha, result=None):
    result = replace(result or recorded.result(), head_sha=sha)
    if result.patch_sha256:
        directory.write_patch(recorded.patch())
    directory.write_result(result)
    return result


def without_a_gain(outcome, reason="nothing was faster"):
    result = recorded.result()
    fields = {"outcome": outcome, "reason": reason, "exit_code": 2 if outcome == "failed" else 0}
    targets = [replace(t, replacements=(), cases=(), gates=(), **fields) for t in result.targets]
    return replace(result, targets=tuple(targets), patch_sha256=None)


def engine(job, directory, progress, on_compared=None):
    script = Path(job.root, SCRIPT)
    word, _, rest = (script.read_text() if script.exists() else "win").partition(" ")
    resumed = directory.started
    directory.write_job(job)
    progress(f"{'resuming' if resumed else 'measuring'} {job.head_sha} {rest}")
    if word == "hang" and not resumed:
        for _ in range(MAX_HANG_S * 20):
            time.sleep(0.05)
            progress("still measuring")
    result = recorded.result()
    if word == "another":
        first = result.targets[0]
        other = replace(first.replacements[0], kernels=("another_kernel",))
        result = replace(result, targets=(replace(first, replacements=(other,)),))
    elif word not in ("win", "hang"):
        result = without_a_gain(word, *([rest] if rest else []))
    return write_run(directory, job.head_sha, result)


def main():
    gc.disable()  # until the imports are done
    from kernelopt.bot.pipeline import watch
    from kernelopt.bot.service import jobs, tasks
    from kernelopt.engine import optimize

    if os.environ.get(HURRY):
        watch.POLL_S, jobs.POLL_S, tasks.RETRY_DELAYS_S = 0.3, 0.1, (0.1,)
    importlib.import_module(f"kernelopt.cli.{sys.argv[1]}")
    optimize.run = engine
    gc.freeze()
    gc.enable()
    return cli.main()


if __name__ == "__main__":
    sys.exit(main())
