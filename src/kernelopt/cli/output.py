"""Commands print results on stdout, and progress and logs on stderr. All of it is redacted."""

import argparse
import json
import logging
import shlex
import sys
from typing import Any

from kernelopt.engine import report
from kernelopt.engine.core import codec, gpus
from kernelopt.engine.core.errors import CouldNotRun
from kernelopt.engine.core.redaction import redact_values
from kernelopt.engine.core.types import SCHEMA, Job, Result
from kernelopt.engine.store.rundir import RunDirectory


def say(text: str) -> None:
    """Print on stdout, which unlike stderr would raise at a character that its encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    print(report.sanitize(text).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def progress(text: str) -> None:
    print(report.sanitize(text), file=sys.stderr, flush=True)


def print_json(**fields: Any) -> None:
    print(json.dumps(redact_values({"schema": SCHEMA, **codec.encode(fields)}), indent=1))


def announce(directory: RunDirectory) -> None:
    progress(f"run directory: {directory.path}")
    if not gpus.is_expected():
        progress("there is no GPU: gates 1 to 3 run in Triton's interpreter, and no patch is made")


def say_how_to_apply(job: Job, result: Result, directory: RunDirectory) -> None:
    if result.patch_sha256:
        apply = shlex.join(["git", "-C", job.root, "apply", str(directory.diff)])
        progress(f"to use the patch: {apply}")


def finish(result: Result, directory: RunDirectory, args: argparse.Namespace, **extra: Any) -> int:
    """Print the result, with the `extra` fields in its JSON form, and return the exit code."""
    if args.json:
        print_json(**codec.encode(result), run_directory=str(directory.path), **extra)
    else:
        say(f"{report.render_terminal(result)}\n\nReport: {directory.report}")
    for target in result.targets:
        if target.outcome == "failed":
            progress(f"kernelopt: {target.name}: {target.reason}")
    if result.exit_code == CouldNotRun.exit_code and "resume" in args:
        progress(f"to go on: --resume {shlex.quote(str(directory.path))}")
    return result.exit_code


class _ProgressHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        origin = f"{record.levelname} {record.name}: " if record.levelno < logging.WARNING else ""
        progress(origin + self.format(record))


def configure_logging(*, verbose: bool) -> None:
    """Print all warnings as progress, and with `verbose` also kernelopt's own debug lines."""
    logging.lastResort = _ProgressHandler(logging.WARNING)
    if verbose:
        logger = logging.getLogger("kernelopt")
        logger.setLevel(logging.DEBUG)
        logger.handlers = [_ProgressHandler()]
        logger.propagate = False  # a root handler that a library installs would not redact
