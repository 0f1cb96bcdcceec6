"""`kernelopt answer RUN_DIR` takes a paused run's agents as far as they can go without its GPU."""

import argparse
import math
from pathlib import Path

from kernelopt.cli import flags, output, paths
from kernelopt.engine.agents import stage
from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.errors import CouldNotRun


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", type=Path, help="a paused run")
    parser.add_argument("--json", action="store_true", help="print the open requests as JSON")
    flags.add_verbose_flag(parser)


def run(args: argparse.Namespace) -> int:
    directories = [paths.open_run_directory(path) for path in args.runs]
    clock = Clock(math.inf, output.progress)
    clock.say("reading the replies" if not stage.has_endpoint() else "asking the endpoint")
    progress = []
    for directory in directories:
        with directory.lock():
            progress.append(stage.continue_conversations(directory, clock))
    waiting = [str(file) for each in progress for file in each.waiting]
    if args.json:
        output.print_json(waiting=waiting)
    else:
        output.say("\n".join(waiting) or "No request is open: go on with --resume.")
    if failure := next((each.failure for each in progress if each.failure), None):
        raise CouldNotRun(f"the endpoint failed ({failure}): the requests stay open")
    return 0
