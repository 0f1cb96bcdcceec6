"""What the bot asks of one repository on GitHub, in typed form."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar
from urllib.parse import quote

from kernelopt.bot.api import Api, Refused
from kernelopt.bot.credentials import Credentials
from kernelopt.bot.resources import CheckRun, Comment, Pull, User
from kernelopt.engine import codec
from kernelopt.engine.errors import BadInput, CouldNotRun

T = TypeVar("T")

Reaction = Literal["eyes", "+1", "-1", "confused"]
Conclusion = Literal["success", "neutral", "failure"]

CHECK_NAME = "kernelopt report"

log = logging.getLogger(__name__)


class GitHub:
    def __init__(self, credentials: Credentials, repository: str) -> None:
        self.repository = repository
        self.url = f"{credentials.server_url}/{repository}"
        self.api = Api(credentials, repository)
        self._writers: dict[str, bool] = {}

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

    def pull(self, number: int) -> Pull:
        try:
            return _decode(Pull, self.api.call("GET", f"/pulls/{number}"))
        except Refused as refusal:
            if refusal.status != 404:
                raise
        raise BadInput(f"{self.repository} has no pull request {number} that this token can see")

    def pulls(self, state: Literal["open", "closed"]) -> Iterator[Pull]:
        """The most recently updated come first."""
        for data in self.api.pages("/pulls", state=state, sort="updated", direction="desc"):
            yield _decode(Pull, data)

    def pulls_from(self, branch: str) -> list[Pull]:
        """Open and closed pull requests from a branch of this repository, oldest first."""
        owner = self.repository.partition("/")[0]
        listed = self.api.pages("/pulls", state="all", head=f"{owner}:{branch}")
        pulls = sorted((_decode(Pull, data) for data in listed), key=lambda pull: pull.number)
        # Gitea ignores the filter.
        return [pull for pull in pulls if pull.head.name == branch and not pull.is_fork]

    def create_pull(self, head: str, base: str, title: str, body: str) -> Pull:
        def find() -> Any:
            return _first(codec.encode(pull) for pull in self.pulls_from(head) if pull.is_open)

        fields = {"head": head, "base": base, "title": title, "body": body}
        return _decode(Pull, self.api.create("/pulls", fields, find))

    def edit_pull(self, number: int, **fields: str) -> Pull:
        return _decode(Pull, self.api.call("PATCH", f"/pulls/{number}", fields))

    def comments(self, number: int, since: str | None = None) -> list[Comment]:
        query = {"since": since} if since else {}
        listed = self.api.pages(f"/issues/{number}/comments", None, **query)
        return [_decode(Comment, data) for data in listed]

    def create_comment(self, number: int, body: str) -> Comment:
        def find() -> Any:
            return _first(data for data in self.api.pages(path) if data["body"] == body)

        path = f"/issues/{number}/comments"
        return _decode(Comment, self.api.create(path, {"body": body}, find))

    def edit_comment(self, comment: Comment, body: str) -> None:
        self.api.call("PATCH", f"/issues/comments/{comment.id}", {"body": body})

    def delete_comment(self, comment: Comment) -> None:
        self._if_allowed("DELETE", f"/issues/comments/{comment.id}")

    def react(self, comment_id: int, reaction: Reaction) -> None:
        self._if_allowed("POST", f"/issues/comments/{comment_id}/reactions", {"content": reaction})

    def start_check(self, sha: str, run_id: str) -> CheckRun | None:
        """None where there are no check runs: only Apps and workflows may write them."""

        def find() -> Any:
            path = f"/commits/{sha}/check-runs"
            listed = self.api.pages(path, "check_runs", check_name=CHECK_NAME, filter="all")
            return _first(data for data in listed if data.get("external_id") == run_id)

        fields = {"name": CHECK_NAME, "head_sha": sha, "external_id": run_id}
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
        output = {"title": title, "summary": summary}
        fields = {"status": "completed", "conclusion": conclusion, "output": output}
        self._if_allowed("PATCH", f"/check-runs/{check.id}", fields)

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
