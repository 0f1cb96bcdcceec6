"""Manages one of the bot's branches and the pull requests from it, of which at most one is open."""

import logging
from dataclasses import dataclass, replace

from kernelopt.bot.git.repository import GitError
from kernelopt.bot.github.api import Refused
from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.remote import BranchMoved, PushRefused, Remote
from kernelopt.bot.github.resources import Pull
from kernelopt.bot.publish import markers, signing
from kernelopt.bot.publish.markers import Offer

BRANCH_PREFIX = "kernelopt/"
CREATION_SETTING = "Allow GitHub Actions to create and approve pull requests"

_NOTICE = "> **Do not merge:** "

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OfferStatus:
    """This says what became of an attempt to open or update the follow-up."""

    note: str = ""  # Markdown, for the source pull request
    pull: Pull | None = None  # set when it holds this run's patch and report
    undelivered: bool = False  # the patch is in no pull request, so the report must hold it
    failure: Exception | None = None  # what kept the follow-up from being updated
    interrupted: bool = False  # the job ended before the update did


class OfferBranch:
    """An offer branch holds a patch on top of `tip`, the measured commit of the branch `base`."""

    def __init__(self, github: GitHub, remote: Remote, name: str, base: str, tip: str) -> None:
        self._github = github
        self._remote = remote
        self._base, self._tip = base, tip
        self.branch = f"{BRANCH_PREFIX}{name}"
        self._history = github.list_pulls_from(self.branch)
        self._open = next((pull for pull in self._history if pull.is_open), None)

    @property
    def pending(self) -> Offer | None:
        """Return the offer that nobody has accepted or refused yet."""
        pull = self._open or next(filter(self._was_closed_with_base, self._history[-1:]), None)
        return _read_offer(pull) if pull else None

    def find_merged(self, sha: str, verified_on: str | None) -> Pull | None:
        merged = (p for p in self._history if p.is_merged and p.merge_commit_sha == sha)
        return next((pull for pull in merged if _read_offer(pull).sha == verified_on), None)

    def propose(self, commit: str, title: str, report: str, offer: Offer) -> OfferStatus:
        if refusal := self.find_refusal(offer):
            self.withdraw("all that is left to offer was refused before")
            return OfferStatus(
                f"This change is not offered again, since #{refusal.number} was closed without "
                "merging. Reopen that one to take it back."
            )
        tip = self._remote.fetch_branch(self.branch)
        if not self._may_replace(tip):
            return self._leave_alone()
        # GitHub does not reopen a pull request whose branch was force-pushed, so this goes first.
        pull = self._open or (self._reopen() if tip else None)
        identify = self._remote.local.identify
        if tip is None or identify(tip) != identify(commit):
            signed = signing.sign(self._github, self._remote, commit)
            try:
                self._remote.move_branch(self.branch, expected=tip, to=signed)
            except (PushRefused, GitError):
                self.warn_if_outdated()
                raise
            except BranchMoved as error:
                if self._may_replace(self._remote.fetch_branch(self.branch)):
                    raise
                log.debug("the branch is a person's now: %s", error)
                return self._leave_alone()
        return self._open_or_edit(pull, title, markers.mark(offer, report))

    def withdraw(self, why: str) -> OfferStatus:
        if self._open is None:
            self.delete_unused_branch()
            return OfferStatus()
        if not self._may_replace(self._remote.fetch_branch(self.branch)):
            return OfferStatus(f"#{self._open.number} stays open, since it has a person's commit.")
        offer = replace(_read_offer(self._open), withdrawn=True)
        body = markers.mark(offer, _add_notice(self._open, why))
        self._github.edit_pull(self._open.number, state="closed", body=body)
        self.delete_unused_branch()
        return OfferStatus(f"Closed #{self._open.number}: {why}.")

    def delete_unused_branch(self) -> None:
        if self._history and self._is_unused():
            tip = self._remote.fetch_branch(self.branch)
            if tip and self._may_replace(tip):
                try:
                    self._remote.move_branch(self.branch, expected=tip, to=None)
                except PushRefused as refusal:  # a ruleset may forbid deletions
                    log.warning("%s", refusal)

    def warn_if_outdated(self) -> OfferStatus:
        """Keep the follow-up open after an undecided run, but mark it as not verified."""
        if self._open is None or _read_offer(self._open).sha == self._tip:
            return OfferStatus()
        why = f"it could not be verified on {self._tip}"
        body = markers.mark(_read_offer(self._open), _add_notice(self._open, why))
        if body != self._open.body:
            self._github.edit_pull(self._open.number, body=body)
        return OfferStatus(f"#{self._open.number} is out of date: {why}.")

    def _open_or_edit(self, pull: Pull | None, title: str, body: str) -> OfferStatus:
        base = self._base
        if pull is None:
            try:
                pull = self._github.create_pull(self.branch, base, title, body)
            except Refused as refusal:
                if refusal.status != 403:
                    raise
                log.debug("cannot open the follow-up: %s", refusal)
                return OfferStatus(
                    f"The patch is on the branch `{self.branch}`, but GitHub did not let "
                    f"kernelopt open a pull request: [open it yourself]"
                    f"({self._github.compare_url(base, self.branch)}). For next time, turn on "
                    f'"{CREATION_SETTING}" under Settings → Actions → General, or give '
                    "kernelopt a token that may write pull requests.",
                    undelivered=True,
                )
        if (pull.body, pull.base.name) != (body, base):
            moved = {"base": base} if pull.base.name != base else {}
            pull = self._github.edit_pull(pull.number, title=title, body=body, **moved)
        return OfferStatus(f"The verified patch and its report are in #{pull.number}.", pull)

    def _reopen(self) -> Pull | None:
        last = self._history[-1] if self._history else None
        if last is None or not last.is_abandoned or not _read_offer(last).withdrawn:
            return None
        try:
            return self._github.edit_pull(last.number, state="open")
        except Refused as refusal:
            log.info("cannot reopen %d, so a new follow-up is opened: %s", last.number, refusal)
            return None

    def _leave_alone(self) -> OfferStatus:
        self.warn_if_outdated()
        return OfferStatus(
            f"`{self.branch}` has a person's commit, so kernelopt leaves it alone, and the patch "
            "is below. Merge or delete that branch to get follow-ups again.",
            undelivered=True,
        )

    def _may_replace(self, tip: str | None) -> bool:
        if tip is None or self._remote.local.is_bot_commit(tip):
            return True
        # A person's commit is safe once it was merged. Only this ref stops following the branch.
        merged = (f"refs/pull/{pull.number}/head" for pull in self._history if pull.is_merged)
        return any(self._remote.fetch(ref, "merged") == tip for ref in merged)

    def find_refusal(self, offer: Offer) -> Pull | None:
        """Return the last follow-up that a person closed, if `offer` holds nothing new."""
        refused = list(filter(self._is_refused, self._history))
        changes = {change for pull in refused for change in _read_offer(pull).changes}
        return refused[-1] if refused and changes.issuperset(offer.changes) else None

    def _is_unused(self) -> bool:
        """Return False after a refusal, since reopening a pull request needs its branch."""
        return not any(map(self._is_refused, self._history[-1:]))

    def _is_refused(self, pull: Pull) -> bool:
        return pull.is_abandoned and not (
            _read_offer(pull).withdrawn or self._was_closed_with_base(pull)
        )

    def _was_closed_with_base(self, pull: Pull) -> bool:
        return False


def _read_offer(pull: Pull) -> Offer:
    # One that a person opened from the branch has no marker.
    return markers.read(Offer, pull.body) or Offer()


def _add_notice(pull: Pull, why: str) -> str:
    text = markers.strip(pull.body)
    report = text.partition("\n")[2].lstrip() if text.startswith(_NOTICE) else text
    return f"{_NOTICE}{why}.\n\n{report}"
