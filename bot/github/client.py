"""What the bot asks of one repository on GitHub, in typed form."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar
from urllib.parse import quote

from kernelopt.bot.github.api import Api, Refused
from kernelopt.bot.github.credentials import Credentials
from kernelopt.bot.github.resources import CheckRun, Comment, GitObject, Pull, User
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.redaction import redact

T = TypeVar("T")

Reaction = Literal["eyes", "+1", "-1", "confused"]
_RECENTLY_CLOSED = 100

Conclusion = Literal["success", "neutral", "failure", "cancelled"]

CHECK_NAME = "kernelopt report"

log = logging.getLogger(__name__)


class GitHub:
    """All text that the bot posts passes through here, and is redacted on its way."""

    def __init__(self, credentials: Credentials, repository: str, gpu: str = "") -> None:
        """`gpu` tells apart the jobs of a repository that runs one for each kind of GPU."""
        self.repository = repository
        self.gpu = gpu
        self.url = f"{credentials.server_url}/{repository}"
        self.api = Api(credentials, repository)
        self._owner = repository.partition("/")[0]
        self._writers: dict[str, bool] = {}

    def labelled(self, title: str) -> str:
        return f"{title} ({self.gpu})" if self.gpu else title

    def suffixed(self, branch: str) -> str:
        return f"{branch}-{self.gpu}" if self.gpu else branch

    def compare_url(self, base: str, head: str) -> str:
        return f"{self.url}/compare/{quote(base)}...{quote(head)}?expand=1"

    def can_write(self, user: User | None) -> bool:
        if user is None:
            return False
        if user.login not in self._writers:
            try:
                answer = self.api.call("GET", f"/collaborators/{quote(user.login)}/permission")
            except Refused as refusal:
                if refusal.status != 404:
                    raise
                answer = {}
            self._writers[user.login] = answer.get("permission") in ("write", "admin", "owner")
        return self._writers[user.login]

    def get_pull(self, number: int) -> Pull:
        try:
            pull = _decode(Pull, self.api.call("GET", f"/pulls/{number}"))
        except Refused as refusal:
            if refusal.status != 404:
                raise
            problem = f"{self.repository} has no pull request {number} that this token can see"
            raise BadInput(problem) from None
        if pull.base.repo:  # after a transfer, paths are redirected but filters are not
            self._owner = pull.base.repo.full_name.partition("/")[0]
        return pull

    def pulls(self, state: Literal["open", "closed"]) -> Iterator[Pull]:
        """The most recently updated come first."""
        for data in self.api.pages("/pulls", state=state, sort="updated", direction="desc"):
            yield _decode(Pull, data)

    def pulls_from(self, branch: str) -> list[Pull]:
        """Open and closed pull requests from a branch of this repository, oldest first."""
        listed = self.api.pages("/pulls", state="all", head=f"{self._owner}:{branch}")
        pulls = sorted((_decode(Pull, data) for data in listed), key=lambda pull: pull.number)
        # Gitea ignores the filter.
        return [pull for pull in pulls if pull.head.name == branch and not pull.is_fork]

    def create_pull(self, head: str, base: str, title: str, body: str) -> Pull:
        def find() -> Any:
            return _first(codec.encode(pull) for pull in self.pulls_from(head) if pull.is_open)

        fields = {"head": head, "base": base, "title": redact(title), "body": redact(body)}
        return _decode(Pull, self.api.create("/pulls", fields, find))

    def edit_pull(self, number: int, **fields: str) -> Pull:
        fields |= {name: redact(fields[name]) for name in ("title", "body") if name in fields}
        return _decode(Pull, self.api.call("PATCH", f"/pulls/{number}", fields))

    def comments(self, number: int, since: str | None = None) -> list[Comment]:
        query = {"since": since} if since else {}
        listed = self.api.pages(f"/issues/{number}/comments", None, **query)
        return [_decode(Comment, data) for data in listed]

    def recently_closed(self) -> Iterator[Pull]:
        return itertools.islice(self.pulls("closed"), _RECENTLY_CLOSED)

    def recent_comments(self, since: str) -> Iterator[Comment]:
        """Return the comments of the whole repository, the most recently updated first."""
        listed = self.api.pages("/issues/comments", since=since, sort="updated", direction="desc")
        return (_decode(Comment, data) for data in listed)

    def create_comment(self, number: int, body: str) -> Comment:
        def find() -> Any:
            return _first(data for data in self.api.pages(path) if data["body"] == body)

        path, body = f"/issues/{number}/comments", redact(body)
        return _decode(Comment, self.api.create(path, {"body": body}, find))

    def edit_comment(self, comment: Comment, body: str) -> None:
        self.api.call("PATCH", f"/issues/comments/{comment.id}", {"body": redact(body)})

    def delete_comment(self, comment: Comment) -> None:
        self._if_allowed("DELETE", f"/issues/comments/{comment.id}")

    def react(self, comment_id: int, reaction: Reaction) -> None:
        self._if_allowed("POST", f"/issues/comments/{comment_id}/reactions", {"content": reaction})

    def checks(self, sha: str) -> Iterator[CheckRun]:
        path, name = f"/commits/{sha}/check-runs", self.labelled(CHECK_NAME)
        listed = self.api.pages(path, "check_runs", check_name=name, filter="all")
        return (_decode(CheckRun, data) for data in listed)

    def start_check(self, sha: str, run_id: str) -> CheckRun | None:
        """None where there are no check runs: only Apps and workflows may write them."""

        def find() -> Any:
            return _first(codec.encode(c) for c in self.checks(sha) if c.external_id == run_id)

        fields = {"name": self.labelled(CHECK_NAME), "head_sha": sha, "external_id": run_id}
        try:
            return _decode(
                CheckRun,
                find() or self.api.create("/check-runs", {**fields, "status": "in_progress"}, find),
            )
        except Refused as refusal:
            log.info("no check run: %s", refusal)
            return None

    def finish_check(
        self, check: CheckRun, conclusion: Conclusion, title: str, summary: str
    ) -> None:
        output = {"title": redact(title), "summary": redact(summary)}
        fields = {"status": "completed", "conclusion": conclusion, "output": output}
        self._if_allowed("PATCH", f"/check-runs/{check.id}", fields)

    def create_blob(self, base64: str) -> str:
        blob = self.api.call("POST", "/git/blobs", {"content": base64, "encoding": "base64"})
        return _decode(GitObject, blob).sha

    def create_tree(self, base: str, entries: list[dict[str, str | None]]) -> str:
        tree = self.api.call("POST", "/git/trees", {"base_tree": base, "tree": entries})
        return _decode(GitObject, tree).sha

    def create_signed_commit(self, message: str, tree: str, parent: str) -> str | None:
        """Return None if GitHub did not sign it, as for a person's token."""
        fields = {"message": message, "tree": tree, "parents": [parent]}
        commit = _decode(GitObject, self.api.call("POST", "/git/commits", fields))
        return commit.sha if commit.verification.verified else None

    def _if_allowed(self, verb: str, path: str, body: object = None) -> None:
        try:
            self.api.call(verb, path, body)
        except Refused as refusal:
            log.warning("%s", refusal)


def _first(items: Iterable[T]) -> T | None:
    return next(iter(items), None)


def _decode(kind: type[T], data: Any) -> T:
    try:
        return codec.decode(kind, data)
    except codec.DecodeError as error:
        raise CouldNotRun(f"GitHub sent a {kind.__name__} that makes no sense: {error}") from error
