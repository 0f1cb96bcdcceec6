"""`kernelopt action`: the GitHub Action's entry."""

import argparse
import logging
import os
import traceback

from kernelopt.bot import action, storage
from kernelopt.bot.pipeline import Engine, Machine
from kernelopt.cli import shared
from kernelopt.engine import optimize
from kernelopt.engine.core.errors import CouldNotRun, KerneloptError


class _Progress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        shared.progress(self.format(record))


def log_as_progress() -> None:
    """Print warnings like all other output: redacted, and with no commands for a runner."""
    logging.lastResort = _Progress(logging.WARNING)


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_host_flags(parser, sandbox="auto")


def run(arguments: argparse.Namespace, engine: Engine = optimize.run) -> int:
    log_as_progress()
    # A runner obeys commands in a job's log, and errors quote the repository. So they end here.
    try:
        host = shared.host_from(arguments)
        machine = Machine(engine, storage.Storage(storage.default_root()), host, shared.progress)
        return action.run(os.environ, machine)
    except KerneloptError as error:
        shared.progress(f"kernelopt: {error}")
        return error.exit_code
    except Exception:  # noqa: BLE001
        shared.progress(traceback.format_exc())
        return CouldNotRun.exit_code
