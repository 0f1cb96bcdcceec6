"""`kernelopt serve`: the webhook, and on SQLite its one worker too."""

import argparse
import logging
import os

from waitress.server import create_server

from kernelopt.bot import events
from kernelopt.bot.app import create_app
from kernelopt.bot.pipeline import Engine
from kernelopt.cli import worker
from kernelopt.engine import search
from kernelopt.engine.errors import BadInput, CouldNotRun

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", metavar="N", type=int, default=8000, help="(default: %(default)s)")
    worker.configure(parser)


def run(arguments: argparse.Namespace, engine: Engine = search.run) -> int:
    secret = os.environb.get(b"KERNELOPT_WEBHOOK_SECRET", b"")
    if not secret.strip():
        raise BadInput(
            "set KERNELOPT_WEBHOOK_SECRET to the webhook's secret: without one, "
            "anyone could start jobs"
        )
    if not 0 < arguments.port < 2**16:
        raise BadInput("--port must be from 1 to 65535")
    service = worker.service_from(arguments, engine)
    address = f"{arguments.host}:{arguments.port}"
    try:
        server = create_server(
            create_app(secret, service),
            host=arguments.host,
            port=arguments.port,
            max_request_body_size=events.MAX_BYTES + 1,  # the first size that it refuses
            ident="kernelopt",
        )
    except (OSError, ValueError) as error:
        raise CouldNotRun(f"cannot listen on {address}: {error}") from None
    # With Postgres, the GPUs are on other hosts.
    has_workers = bool(os.environ.get(worker.DATABASE_URL))
    with service.working_on(["triage"] if has_workers else ["triage", "run"]):
        log.info("listening", extra={"address": address})
        server.run()  # until SIGINT or SIGTERM
    return 0
