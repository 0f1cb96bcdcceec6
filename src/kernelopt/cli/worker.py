"""`kernelopt worker` runs the service's jobs on one GPU."""

import argparse
import logging
import os
import signal
import tempfile
from pathlib import Path

from kernelopt.bot.github import credentials
from kernelopt.bot.pipeline import storage
from kernelopt.bot.service import database, logs
from kernelopt.bot.service.repositories import load_repositories
from kernelopt.bot.service.tasks import Service
from kernelopt.cli import flags
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.logs import ignoring

DATABASE_URL = "KERNELOPT_DATABASE_URL"

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--state-dir",
        metavar="DIR",
        type=Path,
        default=storage.default_root(),
        help="for clones, caches, runs and SQLite (default: kernelopt/bot in your cache)",
    )
    add(
        "--disk-gb",
        metavar="N",
        type=float,
        default=storage.DEFAULT_LIMIT_GB,
        help="how much to keep between jobs, for each GPU (default: %(default).0f)",
    )
    add(
        "--repositories",
        metavar="FILE",
        type=Path,
        help="the repositories to serve, each with its python or image (default: all)",
    )
    flags.add_host_flags(parser, sandbox="auto")
    parser.set_defaults(configure_logging=logs.configure)


def run(args: argparse.Namespace) -> int:
    credentials.require(os.environ)
    with build_service(args).work_on(["run"]):
        log.info("waiting for jobs")
        with ignoring("waiting for jobs", KeyboardInterrupt):
            while True:
                signal.pause()
    return 0


def build_service(args: argparse.Namespace) -> Service:
    if not args.disk_gb > 0:
        raise BadInput("--disk-gb must be more than 0")
    repositories = load_repositories(args.repositories, flags.read_host(args))
    github = credentials.from_environment(os.environ)
    disk = storage.Storage(args.state_dir, args.disk_gb)
    # Checkouts go there too, so that what a killed job leaves is cleared by the next.
    tempfile.tempdir = str(disk.scratch)
    jobs = database.connect(os.environ.get(DATABASE_URL), args.state_dir)
    return Service(jobs, github, repositories, disk)
