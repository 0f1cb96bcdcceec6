"""Sends requests to one repository's REST API, through expired tokens, rate limits and outages.

PyGithub only mints an App's tokens. Its retries repeat a POST after a 5xx, which doubles the
comment when the first one was stored, and it takes the 307 of a renamed repository for success.
"""

import contextlib
import functools
import itertools
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any, TypeVar
from urllib.parse import urlencode, urljoin, urlsplit

import requests
from github import Auth, Github, GithubException
from requests.structures import CaseInsensitiveDict

from kernelopt import __version__
from kernelopt.bot.github.credentials import Credentials
from kernelopt.engine.core import redaction
from kernelopt.engine.core.errors import CouldNotRun

T = TypeVar("T")

# Later versions have no `merge_commit_sha`, and Enterprise Server may have no later version.
VERSION = "2022-11-28"

ATTEMPTS = 4
FIRST_BACKOFF_S = 1.0
MAX_RATE_LIMITS = 6  # for one request
MAX_WAIT_S = 3900.0  # for one request; the primary limit is reset every hour
DEFAULT_RATE_LIMIT_S = 60.0  # what GitHub asks for when it names no time
TIMEOUT_S = 20

_USER_AGENT = f"kernelopt/{__version__}"
_HEADERS = {
    "Accept": "application/vnd.github+json",
    "User-Agent": _USER_AGENT,
    "X-GitHub-Api-Version": VERSION,
}
_PAGE_SIZE = 100
_MAX_REDIRECTS = 5
_MAX_BACKOFF_S = 600.0
_RATE_LIMIT_MESSAGE = re.compile("rate limit|abuse detection|submitted too quickly", re.IGNORECASE)

log = logging.getLogger(__name__)


class Refused(CouldNotRun):
    """GitHub understood the request, and said no."""

    def __init__(self, request: str, status: int, reason: str) -> None:
        super().__init__(f"GitHub answered {status} to {request}: {reason}")
        self.status = status
        self.reason = reason


class Unavailable(CouldNotRun):
    """The request may work later. After a 5xx or a lost connection, it may have worked already."""


class RateLimited(Unavailable):
    """GitHub wants no request for `wait_s` seconds."""

    def __init__(self, message: str, wait_s: float) -> None:
        super().__init__(message)
        self.wait_s = wait_s


class Api:
    def __init__(self, credentials: Credentials, repository: str) -> None:
        self._credentials = credentials
        self._root = f"/repos/{repository}"
        self._session = requests.Session()
        self._auth: Auth.Auth | None = None  # of an App's installation
        self._max_wait_s = MAX_WAIT_S
        self._cache: dict[str, requests.Response] = {}

    def get_token(self) -> str:
        """Return a token for git. An App's is minted anew when the last is about to expire."""

        def once() -> str:
            with self._translate_errors("the request for a token"):
                return _use_token(self._log_in())

        return self.retry(once)

    def call(self, verb: str, path: str, body: object = None) -> Any:
        """Send an idempotent request, with retries, and return its JSON."""
        return self.retry(lambda: _parse_body(self._send(verb, path, body)))

    def create(self, path: str, body: object, find: Callable[[], Any]) -> Any:
        """Send a POST that must take effect once. Before a retry, `find` looks for that effect."""
        attempts = itertools.count()

        def once() -> Any:
            found = find() if next(attempts) else None
            return found or _parse_body(self._send("POST", path, body))

        return self.retry(once)

    def paginate(self, path: str, key: str | None = None, **query: str | int) -> Iterator[Any]:
        """Yield the items of a list. Pages are counted, since Gitea's links have another format."""
        for page in itertools.count(1):
            target = f"{path}?{urlencode({**query, 'per_page': _PAGE_SIZE, 'page': page})}"
            response = self.retry(functools.partial(self._send, "GET", target, None))
            yield from _parse_body(response)[key] if key else _parse_body(response)
            if 'rel="next"' not in response.headers.get("link", ""):
                return

    @contextlib.contextmanager
    def limit_wait(self, seconds: float) -> Iterator[None]:
        """Limit how long each request may wait between its attempts. With 0, it has only one."""
        before, self._max_wait_s = self._max_wait_s, seconds
        try:
            yield
        finally:
            self._max_wait_s = before

    def retry(self, request: Callable[[], T]) -> T:
        """Repeat `request` while it raises `Unavailable`. A rate limit uses up no attempt."""
        failures = rate_limits = 0
        wait_s = waited_s = 0.0
        while True:
            try:
                return request()
            except Unavailable as error:
                if isinstance(error, RateLimited):
                    wait_s = max(error.wait_s, min(2 * wait_s, _MAX_BACKOFF_S))
                    rate_limits += 1
                else:
                    wait_s = FIRST_BACKOFF_S * 3**failures
                    failures += 1
                waited_s += wait_s
                is_exhausted = failures >= ATTEMPTS or rate_limits > MAX_RATE_LIMITS
                if is_exhausted or waited_s > self._max_wait_s:
                    raise
                log.warning("%s; trying again in %.0f s", error, wait_s)
                time.sleep(wait_s)

    def _send(self, verb: str, target: str, body: object) -> requests.Response:
        """Send one request. A repeated GET is conditional, since a 304 costs no rate limit."""
        cached = self._cache.get(target) if verb == "GET" else None
        condition = {"If-None-Match": cached.headers["etag"]} if cached else {}
        with self._translate_errors(f"{verb} {self._root}{target.partition('?')[0]}"):
            response = self._request(self._log_in(), verb, target, body, condition)
            if cached and response.status_code == HTTPStatus.NOT_MODIFIED:
                return cached
            data = _parse_body(response)
        # A full page keeps its ETag when a next page begins, and only its links would tell.
        is_full_page = isinstance(data, list) and len(data) >= _PAGE_SIZE
        if verb == "GET" and "etag" in response.headers and not is_full_page:
            self._cache[target] = response
        return response

    def _request(
        self, auth: Auth.Auth, verb: str, target: str, body: Any, headers: Mapping[str, str]
    ) -> requests.Response:
        """Follow redirects here, since requests would turn a POST into a GET after a 301."""

        def authorize(request: requests.PreparedRequest) -> requests.PreparedRequest:
            request.headers["Authorization"] = f"{auth.token_type} {_use_token(auth)}"
            return request

        url = f"{self._credentials.api_url}{self._root}{target}"
        for _ in range(_MAX_REDIRECTS):
            response = self._session.request(
                verb,
                url,
                json=body,
                headers={**_HEADERS, **headers},
                auth=authorize,
                timeout=TIMEOUT_S,
                allow_redirects=False,
            )
            status = response.status_code
            if not response.ok:
                is_json = "json" in response.headers.get("content-type", "")
                data = _parse_body(response) if is_json else None
                raise GithubException(status, data, dict(response.headers))
            if not response.is_redirect:
                return response
            url = urljoin(url, response.headers["location"])
            if urlsplit(url)[:2] != urlsplit(self._credentials.api_url)[:2]:
                raise GithubException(status, {"message": "it leads to another server"})
        raise GithubException(status, {"message": "it redirects in a circle"})

    def _log_in(self) -> Auth.Auth:
        auth = self._credentials.auth
        if self._auth is None and isinstance(auth, Auth.AppAuth):
            installation = _parse_body(self._request(auth, "GET", "/installation", None, {}))
            self._auth = Github(
                auth=auth.get_installation_auth(installation["id"]),
                base_url=self._credentials.api_url,
                user_agent=_USER_AGENT,
                api_version=VERSION,
                timeout=TIMEOUT_S,
                retry=None,
                seconds_between_requests=None,
                seconds_between_writes=None,
            ).requester.auth
        return self._auth or auth

    @contextlib.contextmanager
    def _translate_errors(self, request: str) -> Iterator[None]:
        try:
            yield
        except requests.RequestException as error:
            cause = type(error).__name__
            raise Unavailable(f"cannot reach {self._credentials.api_url} ({cause})") from error
        except GithubException as error:
            refusal = Refused(request, error.status, _read_reason(error.data))
            if wait_s := _rate_limit_wait_s(refusal, CaseInsensitiveDict(error.headers)):
                raise RateLimited(str(refusal), wait_s) from error
            if error.status >= 500:
                raise Unavailable(str(refusal)) from error
            if error.status == 401 and self._auth:
                self._auth = None  # the App's token ended early, or our clock is behind
                raise Unavailable(str(refusal)) from error
            raise refusal from error


def _parse_body(response: requests.Response) -> Any:
    return response.json() if response.content else None


def _use_token(auth: Auth.Auth) -> str:
    """Return the token in use, which is redacted from then on."""
    token = auth.token
    # Most have a shape that is redacted anyway, and a service would pile those up.
    if redaction.redact(token) != redaction.MASK:
        redaction.register(token)
    return token


def _rate_limit_wait_s(refusal: Refused, headers: Mapping[str, str]) -> float | None:
    is_rate_limit = refusal.status == 429 or bool(_RATE_LIMIT_MESSAGE.search(refusal.reason))
    if refusal.status != 403 and not is_rate_limit:
        return None
    if headers.get("retry-after", "").isdigit():
        return max(float(headers["retry-after"]), 1)
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdigit():
        # By GitHub's clock, since this machine's may be wrong.
        date = headers.get("date")
        now = parsedate_to_datetime(date).timestamp() if date else time.time()
        return max(float(reset) - now, 0) + 1
    return DEFAULT_RATE_LIMIT_S if is_rate_limit else None


def _read_reason(data: object) -> str:
    if not isinstance(data, dict):
        return "no reason given"
    details = [item for item in data.get("errors") or () if isinstance(item, dict)]
    messages = [item["message"] for item in (data, *details) if item.get("message")]
    return redaction.redact("; ".join(messages))[:300] or "no reason given"
