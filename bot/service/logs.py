"""Formats the service's log, and that of its libraries, as one JSON object a line on stderr."""

import logging

import structlog

from kernelopt.engine.core.redaction import redact_values


def configure(*, verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=[
                structlog.processors.TimeStamper(fmt="iso", key="time"),
                structlog.stdlib.add_log_level,
                structlog.stdlib.add_logger_name,
                structlog.contextvars.merge_contextvars,
                structlog.stdlib.ExtraAdder(),
                structlog.processors.format_exc_info,
                lambda _logger, _method, record: redact_values(record),
            ],
            processor=structlog.processors.JSONRenderer(),
        )
    )
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("kernelopt").setLevel(logging.DEBUG if verbose else logging.INFO)
    # It warns whenever a request waits at all.
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    # DBOS adds a plain handler of its own unless it finds one.
    logging.getLogger("dbos").addHandler(logging.NullHandler())
