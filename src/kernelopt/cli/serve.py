"""`kernelopt serve` receives webhooks. On SQLite it also runs the one worker."""

import argparse
import logging
import os

from flask import Flask
from waitress.server import create_server

from kernelopt.bot import events
from kernelopt.bot.service.app import create_app
from kernelopt.cli import worker
from kernelopt.engine.core.errors import BadInput, CouldNotRun

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", metavar="N", type=int, default=8000, help="(default: %(default)s)")
    worker.configure(parser)


def run(args: argparse.Namespace) -> int:
    secret = os.environb.get(b"KERNELOPT_WEBHOOK_SECRET", b"")
    if not secret.strip():
        raise BadInput(
            "set KERNELOPT_WEBHOOK_SECRET to the webhook's secret: without one, "
            "anyone could start jobs"
        )
    if not 0 < args.port < 2**16:
        raise BadInput("--port must be from 1 to 65535")
    service = worker.build_service(args)
    # With Postgres, the GPUs are on other hosts.
    has_workers = bool(os.environ.get(worker.DATABASE_URL))
    with service.work_on(["triage"] if has_workers else ["triage", "run"]):
        # Only now, so that an open port means that deliveries can be stored.
        _serve(create_app(secret, service), args.host, args.port)
    return 0


def _serve(app: Flask, host: str, port: int) -> None:
    """Serve until SIGINT or SIGTERM."""
    too_large = events.MAX_BYTES + 1
    try:
        server = create_server(
            app, host=host, port=port, max_request_body_size=too_large, ident="kernelopt"
        )
    except (OSError, ValueError) as error:
        raise CouldNotRun(f"cannot listen on {host}:{port}: {error}") from None
    log.info("listening", extra={"host": host, "port": port})
    server.run()
