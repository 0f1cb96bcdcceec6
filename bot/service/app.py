"""Serves the webhook, which checks a delivery and stores it. All work follows the response."""

import hashlib
import hmac
import logging

from flask import Flask, request
from flask.typing import ResponseReturnValue
from werkzeug.exceptions import BadRequest, HTTPException, ServiceUnavailable, Unauthorized

from kernelopt import __version__
from kernelopt.bot import events
from kernelopt.bot.events import Event
from kernelopt.bot.service.tasks import Service
from kernelopt.engine.core.errors import BadInput

_MAX_DELIVERY_ID = 100

log = logging.getLogger(__name__)


def create_app(secret: bytes, service: Service) -> Flask:
    app = Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = events.MAX_BYTES

    @app.post("/webhook")
    def webhook() -> ResponseReturnValue:
        body = _read_signed_body(secret)
        event = _parse_event(body)
        if event is None or not service.serves(event.repository):
            return {"status": "ignored"}, 200
        if not service.database_is_up:
            raise ServiceUnavailable("the database cannot be reached: deliver this again later")
        delivery = request.headers.get("X-GitHub-Delivery", "")
        if not 0 < len(delivery) <= _MAX_DELIVERY_ID:
            delivery = hashlib.sha256(body).hexdigest()
        service.store(delivery, event)
        where = {"delivery": delivery, "repository": event.repository, "pull": event.number}
        log.info("stored", extra=where)
        return {"status": "stored"}, 202

    @app.get("/healthz")
    def health() -> ResponseReturnValue:
        missing = "cannot run: there are no GitHub credentials"
        jobs = "can run" if service.has_credentials else missing
        status, code = ("ok", 200) if service.database_is_up else ("no database", 503)
        return {"status": status, "jobs": jobs, "version": __version__}, code

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> ResponseReturnValue:
        log.warning("refused", extra={"status": error.code, "reason": error.description})
        return {"error": error.description}, error.code or 500

    return app


def _read_signed_body(secret: bytes) -> bytes:
    signature = request.headers.get("X-Hub-Signature-256")
    if not signature:
        raise Unauthorized("X-Hub-Signature-256 is missing: give the webhook a secret")
    body = request.get_data()
    expected = b"sha256=" + hmac.new(secret, body, "sha256").hexdigest().encode()
    # As bytes, since compare_digest raises on text that is not ASCII.
    if not hmac.compare_digest(expected, signature.encode()):
        raise Unauthorized("the signature does not match KERNELOPT_WEBHOOK_SECRET")
    return body


def _parse_event(body: bytes) -> Event | None:
    name = request.headers.get("X-GitHub-Event")
    if not name:
        raise BadRequest("X-GitHub-Event is missing")
    if body.startswith(b"payload="):
        raise BadRequest("set the webhook's content type to application/json")
    try:
        # A dispatch that reaches a webhook started someone's workflow, and is not meant for us.
        return events.parse("" if name == events.DISPATCH else name, body)
    except BadInput as error:
        raise BadRequest(str(error)) from None
