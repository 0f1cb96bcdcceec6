"""Fetches and pushes. The token reaches git through its environment, never a file or argv."""

import base64
import logging
import os
import re
from pathlib import Path

from kernelopt.bot.git.repository import GitError, Repository
from kernelopt.bot.github import api
from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.resources import FULL_SHA
from kernelopt.engine.core.errors import CouldNotRun

_SETTINGS = {
    "credential.helper": "",  # a helper might store the token, or offer another
    "gc.autoDetach": "false",  # nothing may outlive the job and its lock
    "maintenance.autoDetach": "false",
    "http.lowSpeedLimit": "1",  # a stalled transfer ends
    "http.lowSpeedTime": "120",
}
_REJECTED = re.compile(r"\[remote rejected\]|returned error: 403|HTTP 403")
_RATE_LIMITED = re.compile(r"returned error: 429|HTTP 429")

log = logging.getLogger(__name__)


class PushRefused(CouldNotRun):
    """The server will not take the push, as under a ruleset or a hook. A retry would not help."""


class BranchMoved(CouldNotRun):
    """Someone else pushed to the branch since we looked at it."""


class Remote:
    """A remote pairs a repository on GitHub with a local bare one that holds what was fetched."""

    def __init__(self, github: GitHub, folder: Path, *, shallow: bool = False) -> None:
        self._github = github
        self._url = f"{github.url}.git"
        self._depth = ["--depth=2"] if shallow else []
        folder.mkdir(parents=True, exist_ok=True)
        # The folder is this job's alone, so any lock in it is one that a killed git left.
        for lock in folder.rglob("*.lock"):
            lock.unlink()
        self.local = Repository(folder)
        self.local.run("init", "--bare", "--quiet", "--template=")

    def fetch(self, ref: str, name: str) -> str:
        """Fetch a ref or a commit, and keep it as `name` so that later fetches are incremental."""
        kept = f"refs/kernelopt/{name}"
        self._git("fetch", "--no-tags", "--quiet", *self._depth, self._url, f"+{ref}:{kept}")
        return self.local.resolve(kept)

    def fetch_commit(self, sha: str, number: int) -> None:
        """Fetch one of a pull request's commits, even from a fork or a deleted branch."""
        if not FULL_SHA.fullmatch(sha):
            raise CouldNotRun(f"{sha!r:.80} is not a commit's SHA")
        if not self.local.find(sha):
            self.fetch(f"refs/pull/{number}/head", "head")
        if not self.local.find(sha):  # a merge commit, or that ref lags behind a push
            self.fetch(sha, "commit")

    def find_default_branch(self) -> str:
        listed = self._git("ls-remote", "--symref", self._url, "HEAD")
        if not (found := re.match(r"ref: refs/heads/(\S+)", listed)):
            raise CouldNotRun(f"{self._github.repository} has no default branch")
        return found[1]

    def list_branches(self, pattern: str) -> list[str]:
        listed = self._git("ls-remote", self._url, f"refs/heads/{pattern}")
        return re.findall(r"\trefs/heads/(.+)", listed)

    def fetch_branch(self, branch: str) -> str | None:
        """Fetch a branch and return its tip, or None if it does not exist."""
        try:
            return self.fetch(f"refs/heads/{branch}", "follow-up")
        except GitError as error:
            if "couldn't find remote ref" in error.stderr:
                log.debug("%s has no branch %s", self._github.repository, branch)
                return None
            raise

    def move_branch(self, branch: str, *, expected: str | None, to: str | None) -> None:
        """Move a branch only if it is still at `expected`. None stands for no branch."""
        ref = f"refs/heads/{branch}"
        lease = f"--force-with-lease={ref}:{expected or ''}"
        try:
            self._git("push", "--quiet", lease, self._url, f"{to or ''}:{ref}")
        except GitError as error:
            tip = self.fetch_branch(branch)
            if tip == expected and _REJECTED.search(error.stderr):
                raise PushRefused(self._explain_refusal(branch, error)) from error
            if tip == expected:
                raise
            if tip != to:
                raise BranchMoved(f"someone pushed to {branch} at the same time") from error
            log.debug("the push to %s worked, and only its answer was lost: %s", branch, error)

    def _explain_refusal(self, branch: str, error: GitError) -> str:
        folder = branch.partition("/")[0]
        if folder in self.list_branches(folder):
            return (
                f"git cannot have a branch {branch} while one is named {folder}: "
                "rename or delete that one"
            )
        advice = f"let kernelopt's token and the repository's rules allow pushes to {folder}/*"
        return f"the push to {branch} was refused: {advice}\n{error.stderr}"

    def _git(self, *arguments: str) -> str:
        def once() -> str:
            try:
                return self.local.run_text(*arguments, env=self._build_environment())
            except GitError as error:
                if _RATE_LIMITED.search(error.stderr):
                    raise api.RateLimited(str(error), api.DEFAULT_RATE_LIMIT_S) from error
                raise

        return self._github.api.retry(once)

    def _build_environment(self) -> dict[str, str]:
        login = base64.b64encode(f"x-access-token:{self._github.api.get_token()}".encode()).decode()
        header = f"http.{self._url}.extraHeader"
        # The empty value drops any header from the machine's own git config.
        settings = [*_SETTINGS.items(), (header, ""), (header, f"Authorization: Basic {login}")]
        first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        env = {"GIT_CONFIG_COUNT": str(first + len(settings)), "GIT_ASKPASS": ""}
        for index, (key, value) in enumerate(settings, first):
            env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        return env
