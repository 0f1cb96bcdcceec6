"""Gives typed access to the pull requests, comments, checks and git objects of one repository."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar
from urllib.parse import quote

from kernelopt.bot.github.api import Api, Refused
from kernelopt.bot.github.credentials import Credentials
from kernelopt.bot.github.resources import Annotation, CheckRun, Comment, GitObject, Pull, User
from kernelopt.engine.core import codec
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.redaction import redact, redact_values

T = TypeVar("T")

Reaction = Literal["eyes", "+1", "-1", "confused"]
Conclusion = Literal["success", "neutral", "failure", "cancelled"]

CHECK_NAME = "kernelopt report"
_RECENTLY_CLOSED = 100
_MAX_ANNOTATIONS = 50  # in one request

log = logging.getLogger(__name__)


class GitHub:
    """This is the client for one repository. It redacts all text that the bot posts."""

    def __init__(self, credentials: Credentials, repository: str, gpu: str = "") -> None:
        """Set `gpu` where a repository runs one job for each kind of GPU, to tell them apart."""
        self.repository = repository
        self.gpu = gpu
        self.url = f"{credentials.server_url}/{repository}"
        self.api = Api(credentials, repository)
        self._owner = repository.partition("/")[0]
        self._writers: dict[str, bool] = {}

    def qualify_title(self, title: str) -> str:
        return f"{title} ({self.gpu})" if self.gpu else title

    def qualify_branch(self, branch: str) -> str:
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
                log.debug("%s is no collaborator: %s", user.login, refusal)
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

    def list_pulls(self, state: Literal["open", "closed"]) -> Iterator[Pull]:
        """Yield pull requests, the most recently updated first."""
        return self._list(Pull, "/pulls", state=state, sort="updated", direction="desc")

    def list_pulls_from(self, branch: str) -> list[Pull]:
        """Return all pull requests from a branch of this repository, the oldest first."""
        listed = self._list(Pull, "/pulls", state="all", head=f"{self._owner}:{branch}")
        pulls = sorted(listed, key=lambda pull: pull.number)
        # Gitea ignores the filter.
        return [pull for pull in pulls if pull.head.name == branch and not pull.is_fork]

    def create_pull(self, head: str, base: str, title: str, body: str) -> Pull:
        def find() -> Any:
            return next((codec.encode(p) for p in self.list_pulls_from(head) if p.is_open), None)

        fields = {"head": head, "base": base, "title": redact(title), "body": redact(body)}
        return _decode(Pull, self.api.create("/pulls", fields, find))

    def edit_pull(self, number: int, **fields: str) -> Pull:
        fields |= {name: redact(fields[name]) for name in ("title", "body") if name in fields}
        return _decode(Pull, self.api.call("PATCH", f"/pulls/{number}", fields))

    def list_comments(self, number: int, since: str | None = None) -> list[Comment]:
        query = {"since": since} if since else {}
        return list(self._list(Comment, f"/issues/{number}/comments", **query))

    def list_recently_closed(self) -> Iterator[Pull]:
        return itertools.islice(self.list_pulls("closed"), _RECENTLY_CLOSED)

    def list_recent_comments(self, since: str) -> Iterator[Comment]:
        """Return the comments of the whole repository, the most recently updated first."""
        query = {"since": since, "sort": "updated", "direction": "desc"}
        return self._list(Comment, "/issues/comments", **query)

    def create_comment(self, number: int, body: str) -> Comment:
        def find() -> Any:
            return next((data for data in self.api.paginate(path) if data["body"] == body), None)

        path, body = f"/issues/{number}/comments", redact(body)
        return _decode(Comment, self.api.create(path, {"body": body}, find))

    def edit_comment(self, comment: Comment, body: str) -> None:
        self.api.call("PATCH", f"/issues/comments/{comment.id}", {"body": redact(body)})

    def delete_comment(self, comment: Comment) -> None:
        self._try_call("DELETE", f"/issues/comments/{comment.id}")

    def react(self, comment_id: int, reaction: Reaction) -> None:
        self._try_call("POST", f"/issues/comments/{comment_id}/reactions", {"content": reaction})

    def list_checks(self, sha: str) -> Iterator[CheckRun]:
        path, name = f"/commits/{sha}/check-runs", self.qualify_title(CHECK_NAME)
        listed = self.api.paginate(path, "check_runs", check_name=name, filter="all")
        return (_decode(CheckRun, data) for data in listed)

    def start_check(self, sha: str, run_id: str) -> CheckRun | None:
        """Start this run's check, or return None: only Apps and workflows may write checks."""

        def find() -> Any:
            ours = (check for check in self.list_checks(sha) if check.external_id == run_id)
            return codec.encode(next(ours, None))

        fields = {"name": self.qualify_title(CHECK_NAME), "head_sha": sha, "external_id": run_id}
        fields["status"] = "in_progress"
        try:
            data = find() or self.api.create("/check-runs", fields, find)
        except Refused as refusal:
            log.info("no check run: %s", refusal)
            return None
        return _decode(CheckRun, data)

    def finish_check(
        self, check: CheckRun, conclusion: Conclusion, title: str, summary: str
    ) -> None:
        output = {"title": redact(title), "summary": redact(summary)}
        fields = {"status": "completed", "conclusion": conclusion, "output": output}
        self._try_call("PATCH", f"/check-runs/{check.id}", fields)

    def annotate_check(
        self, check: CheckRun, title: str, summary: str, annotations: Iterable[Annotation]
    ) -> None:
        """Show an early result. GitHub adds these annotations to those that the check has."""
        listed = codec.encode([*itertools.islice(annotations, _MAX_ANNOTATIONS)])
        output = {"title": title, "summary": summary, "annotations": listed}
        self._try_call("PATCH", f"/check-runs/{check.id}", {"output": redact_values(output)})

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

    def _list(self, kind: type[T], path: str, **query: str) -> Iterator[T]:
        return (_decode(kind, data) for data in self.api.paginate(path, None, **query))

    def _try_call(self, verb: str, path: str, body: object = None) -> None:
        try:
            self.api.call(verb, path, body)
        except Refused as refusal:
            log.warning("%s", refusal)


def _decode(kind: type[T], data: Any) -> T:
    try:
        return codec.decode(kind, data)
    except codec.DecodeError as error:
        raise CouldNotRun(f"GitHub sent a {kind.__name__} that makes no sense: {error}") from error
