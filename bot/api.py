"""Requests to one repository's REST API, through expired tokens, rate limits and outages.

PyGithub's own retries are off. They repeat a POST after a 5xx, which doubles the comment when the
first one was stored, and they cannot wait out a rate limit on a write without doing so.
"""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import requests
from github import Auth, Github, GithubException, RateLimitExceededException
from github.Requester import Requester

from kernelopt import __version__
from kernelopt.bot.credentials import Credentials
from kernelopt.engine.errors import CouldNotRun

T = TypeVar("T")

ATTEMPTS = 4
FIRST_BACKOFF_S = 1.0
LONGEST_WAIT_S = 900.0
TIMEOUT_S = 20

log = logging.getLogger(__name__)


class Refused(CouldNotRun):
    """GitHub understood the request, and said no."""

    def __init__(self, request: str, status: int, reason: str) -> None:
        super().__init__(f"GitHub answered {status} to {request}: {reason}")
        self.status = status
        self.reason = reason


class Unavailable(CouldNotRun):
    """The request may work later. After a 5xx or a lost connection, it may have worked already."""

    def __init__(self, message: str, wait_s: float | None = None) -> None:
        super().__init__(message)
        self.wait_s = wait_s  # None: GitHub did not say


class Api:
    def __init__(self, credentials: Credentials, repository: str) -> None:
        self._credentials = credentials
        self._root = f"/repos/{repository}"
        self._requester: Requester | None = None
        self._attempts = ATTEMPTS

    def token(self) -> str:
        """For git. An App's token is minted anew when the last one is about to expire."""

        def current() -> str:
            with self._translating_errors("the request for a token"):
                auth = self._connect().auth
                assert auth is not None
                return auth.token

        return self._retry(current)

    def call(self, verb: str, path: str, body: object = None, **query: str | int) -> Any:
        """A request that does no harm when it is sent twice."""
        return self._retry(lambda: self._send(verb, path, body, query)[1])

    def create(self, path: str, body: object, find: Callable[[], Any]) -> Any:
        """A POST that must take effect once. Before each repeat, `find` looks for that effect."""
        attempts = itertools.count()

        def once() -> Any:
            found = find() if next(attempts) else None
            return found or self._send("POST", path, body, {})[1]

        return self._retry(once)

    def pages(self, path: str, key: str | None = None, **query: str | int) -> Iterator[Any]:
        """The items of a list. Pages are counted, since Gitea's links have another format."""
        page_query = {**query, "per_page": 100}
        for page_query["page"] in itertools.count(1):
            headers, data = self._retry(lambda: self._send("GET", path, None, page_query))
            yield from data[key] if key else data
            if 'rel="next"' not in headers.get("link", ""):
                return

    @contextlib.contextmanager
    def without_retries(self) -> Iterator[None]:
        """For requests that matter less than the time that waiting would take."""
        before, self._attempts = self._attempts, 1
        try:
            yield
        finally:
            self._attempts = before

    def _retry(self, request: Callable[[], T]) -> T:
        for attempt in range(self._attempts - 1):
            try:
                return request()
            except Unavailable as error:
                wait_s = FIRST_BACKOFF_S * 3**attempt if error.wait_s is None else error.wait_s
                if wait_s > LONGEST_WAIT_S:
                    raise
                log.warning("%s; trying again in %.0f s", error, wait_s)
                time.sleep(wait_s)
        return request()

    def _send(
        self, verb: str, path: str, body: object, query: Mapping[str, str | int]
    ) -> tuple[dict[str, Any], Any]:
        url = self._root + path
        with self._translating_errors(f"{verb} {url}"):
            return self._connect().requestJsonAndCheck(verb, url, dict(query), input=body)

    def _connect(self) -> Requester:
        if self._requester is None:
            auth: Auth.Auth = self._credentials.auth
            if isinstance(auth, Auth.AppAuth):
                as_app = self._new_requester(auth)
                _, installation = as_app.requestJsonAndCheck("GET", f"{self._root}/installation")
                auth = auth.get_installation_auth(installation["id"])
            self._requester = self._new_requester(auth)
        return self._requester

    def _new_requester(self, auth: Auth.Auth) -> Requester:
        return Github(
            auth=auth,
            base_url=self._credentials.api_url,
            user_agent=f"kernelopt/{__version__}",
            timeout=TIMEOUT_S,
            retry=None,
            # A job writes a handful of times, far below the limits that pacing is for.
            seconds_between_requests=None,
            seconds_between_writes=None,
        ).requester

    @contextlib.contextmanager
    def _translating_errors(self, request: str) -> Iterator[None]:
        try:
            yield
        except requests.RequestException as error:
            cause = type(error).__name__
            raise Unavailable(f"cannot reach {self._credentials.api_url} ({cause})") from error
        except GithubException as error:
            refusal = Refused(request, error.status, _reason(error.data))
            wait_s = _rate_limit_wait_s(error)
            if wait_s is not None or error.status >= 500:
                raise Unavailable(str(refusal), wait_s) from error
            is_app = isinstance(self._credentials.auth, Auth.AppAuth)
            if error.status == 401 and is_app and self._requester:
                self._requester = None  # the token ended early, or our clock is behind
                raise Unavailable(str(refusal), wait_s=0) from error
            raise refusal from error


def _rate_limit_wait_s(error: GithubException) -> float | None:
    headers = error.headers or {}
    if error.status not in (403, 429):
        return None
    if headers.get("retry-after", "").isdigit():
        return float(headers["retry-after"])
    if headers.get("x-ratelimit-remaining") == "0":
        return max(float(headers.get("x-ratelimit-reset", 0)) - time.time(), 0) + 1
    return 60.0 if error.status == 429 or isinstance(error, RateLimitExceededException) else None


def _reason(data: object) -> str:
    if not isinstance(data, dict):
        return "no reason given"
    details = [item for item in data.get("errors") or () if isinstance(item, dict)]
    messages = [item["message"] for item in (data, *details) if item.get("message")]
    return "; ".join(messages)[:300] or "no reason given"
