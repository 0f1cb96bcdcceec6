"""What the webhook answers, on GitHub's own example payloads."""

import json

import pytest

from kernelopt.bot import events
from kernelopt.bot.service.app import create_app
from tests.support import openapi
from tests.support.service import SECRET, signature


class Inbox:
    database_is_up = has_credentials = True

    def __init__(self):
        self.stored = {}

    def serves(self, repository):
        return repository != "someone/else"

    def store(self, delivery, event):
        self.stored[delivery] = event


@pytest.fixture
def inbox():
    return Inbox()


@pytest.fixture
def post(inbox):
    client = create_app(SECRET.encode(), inbox).test_client()

    def post(event, payload, **headers):
        body = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
        headers = {"X-GitHub-Event": event, "X-Hub-Signature-256": signature(body), **headers}
        return client.post("/webhook", data=body, headers=headers).status_code

    return post


@pytest.fixture
def opened():
    return openapi.payloads("pull_request", "opened")[0]


def test_stores_the_pull_request_events_that_matter_and_ignores_the_rest(post):
    wanted = ("opened", "reopened", "synchronize", "ready_for_review", "closed")
    for payload in openapi.payloads("pull_request"):
        assert post("pull_request", payload) == (202 if payload["action"] in wanted else 200)
    for event in ("ping", "push", "issue_comment", "workflow_dispatch", "installation"):
        assert {post(event, payload) for payload in openapi.payloads(event)} == {200}


@pytest.mark.parametrize(
    ("action", "author", "is_pull", "status"),
    [
        ("created", "User", True, 202),
        ("edited", "User", True, 200),
        ("created", "Bot", True, 200),
        ("created", "User", False, 200),
    ],
)
def test_a_command_is_a_persons_new_comment_on_a_pull_request(
    post, action, author, is_pull, status
):
    payload = openapi.payloads("issue_comment", action)[0]
    payload["comment"]["body"], payload["comment"]["user"]["type"] = "/kernelopt", author
    payload["issue"]["pull_request"] = {"url": ""} if is_pull else None

    assert post("issue_comment", payload) == status


@pytest.mark.parametrize("signed", ["", "sha256=", "sha256=é", signature(b"{}", "another secret")])
def test_a_wrong_signature_is_401(post, inbox, opened, signed):
    assert post("pull_request", opened, **{"X-Hub-Signature-256": signed}) == 401
    assert not inbox.stored


@pytest.mark.parametrize(
    "body",
    [b"", b"\xff", b"[]", b"null", b"{}", b'{"action": "opened"}', b"payload=%7B", b"[" * 10**5],
    ids=lambda body: repr(body[:24]),
)
def test_a_body_that_is_not_the_events_object_is_400(post, body):
    assert post("pull_request", body) == 400


@pytest.mark.parametrize(
    ("part", "field", "value"),
    [
        ("repository", "full_name", "../.."),
        ("repository", "full_name", "a/b/../c"),
        ("pull_request", "number", "1/merge"),
        ("pull_request", "updated_at", "yesterday"),
    ],
)
def test_a_field_of_the_wrong_shape_is_400(post, opened, part, field, value):
    opened[part][field] = value

    assert post("pull_request", opened) == 400


def test_a_body_past_githubs_limit_is_413(post):
    assert post("pull_request", b" " * (events.MAX_BYTES + 1)) == 413


def test_a_repository_that_is_not_served_is_ignored(post, inbox, opened):
    opened["repository"]["full_name"] = "someone/else"

    assert (post("pull_request", opened), inbox.stored) == (200, {})
