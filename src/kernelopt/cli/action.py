"""`kernelopt action` is the entry point of the GitHub Action."""

import argparse
import os
from pathlib import Path

from kernelopt.bot import action
from kernelopt.bot.pipeline import storage
from kernelopt.bot.pipeline.machine import Machine
from kernelopt.cli import flags, output


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_host_flags(parser, sandbox="auto")
    # GitHub sets this when a job is re-run with debug logging.
    parser.set_defaults(verbose=os.environ.get("RUNNER_DEBUG") == "1")


def run(args: argparse.Namespace) -> int:
    host, disk = flags.read_host(args, Path()), storage.Storage(storage.default_root())
    return action.run(os.environ, Machine(disk, host, output.progress))
