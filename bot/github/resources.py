"""Declares the parts of GitHub's objects that the bot reads, under GitHub's own field names."""

import re
import time
from dataclasses import dataclass
from datetime import datetime

from kernelopt.engine.core.codec import DecodeError

FULL_SHA = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
REPOSITORY_NAME = re.compile(r"[\w-][\w.-]*/(?!\.\.?$)[\w.-]+", re.ASCII)


def parse_time(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def format_time(epoch_s: float | None = None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(epoch_s))


@dataclass(frozen=True)
class User:
    login: str
    type: str = "User"

    KEY_FIELDS = "login type"

    @property
    def is_bot(self) -> bool:
        return self.type == "Bot" or self.login.endswith("[bot]")


@dataclass(frozen=True)
class Repo:
    full_name: str

    def __post_init__(self) -> None:
        # The name goes into URLs and folder names.
        if not REPOSITORY_NAME.fullmatch(self.full_name):
            raise DecodeError(f"{self.full_name!r:.80} is not a repository's OWNER/NAME")


@dataclass(frozen=True)
class Branch:
    ref: str
    sha: str
    repo: Repo | None = None  # None: a fork that was deleted
    label: str | None = None

    @property
    def name(self) -> str:
        # Once a branch is deleted, Gitea has its name only in the label.
        return self.label if self.label and self.ref.startswith("refs/pull/") else self.ref


@dataclass(frozen=True)
class Label:
    name: str


@dataclass(frozen=True)
class Pull:
    number: int
    state: str
    html_url: str
    head: Branch
    base: Branch
    updated_at: str
    user: User | None = None  # None: the account was deleted
    body: str | None = None
    draft: bool = False
    labels: tuple[Label, ...] = ()
    closed_at: str | None = None
    merged_at: str | None = None
    merge_commit_sha: str | None = None
    comments: int = 0  # a count, so that a poll notices a new comment

    def has_label(self, name: str) -> bool:
        return any(label.name == name for label in self.labels)

    @property
    def is_open(self) -> bool:
        return self.state == "open"

    @property
    def is_merged(self) -> bool:
        return self.merged_at is not None

    @property
    def is_abandoned(self) -> bool:
        return not self.is_open and not self.is_merged

    @property
    def is_fork(self) -> bool:
        return self.head.repo != self.base.repo

    @property
    def tip(self) -> str:
        """Return the commit to measure. After a merge, that is the one in the base branch."""
        return self.merge_commit_sha if self.is_merged and self.merge_commit_sha else self.head.sha

    @property
    def tip_branch(self) -> str:
        """Return the branch that holds `tip`, which is the base of a follow-up."""
        return self.base.name if self.is_merged else self.head.name


@dataclass(frozen=True)
class Comment:
    id: int
    created_at: str
    html_url: str
    body: str = ""
    user: User | None = None
    updated_at: str = ""


@dataclass(frozen=True)
class Annotation:
    path: str
    start_line: int
    end_line: int
    annotation_level: str
    title: str
    message: str


@dataclass(frozen=True)
class CheckOutput:
    annotations_count: int = 0


@dataclass(frozen=True)
class CheckRun:
    id: int
    status: str
    external_id: str | None = None
    output: CheckOutput = CheckOutput()


@dataclass(frozen=True)
class Verification:
    verified: bool = False


@dataclass(frozen=True)
class GitObject:
    sha: str
    verification: Verification = Verification()  # of a commit's signature

    def __post_init__(self) -> None:
        # It goes into git's arguments.
        if not FULL_SHA.fullmatch(self.sha):
            raise DecodeError(f"{self.sha!r:.80} is not a SHA")
