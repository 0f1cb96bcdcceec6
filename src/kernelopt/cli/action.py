"""`kernelopt action`: the GitHub Action's entry."""

import argparse
import os
import traceback

from kernelopt.bot import action
from kernelopt.bot.pipeline import storage
from kernelopt.bot.pipeline.machine import Engine, Machine
from kernelopt.cli import shared
from kernelopt.engine import optimize
from kernelopt.engine.core.errors import CouldNotRun, KerneloptError


def configure(parser: argparse.ArgumentParser) -> None:
    shared.add_host_flags(parser, sandbox="auto")
    # GitHub sets this when a job is re-run with debug logging.
    parser.set_defaults(verbose=os.environ.get("RUNNER_DEBUG") == "1")


def run(arguments: argparse.Namespace, engine: Engine = optimize.run) -> int:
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
