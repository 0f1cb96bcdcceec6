"""One of the bot's branches, and the pull requests made from it. At most one is open."""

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
class Proposal:
    commit: str
    title: str
    report: str
    offer: Offer


@dataclass(frozen=True)
class Standing:
    """What became of the follow-up."""

    note: str = ""  # Markdown, for the source pull request
    pull: Pull | None = None  # set when it holds this run's patch and report
    undelivered: bool = False  # the patch is in no pull request, so the report must hold it
    failure: Exception | None = None  # what kept the follow-up from being updated


class OfferBranch:
    def __init__(self, github: GitHub, remote: Remote, name: str, base: str, tip: str) -> None:
        """`tip` is the commit of the branch `base` that is being measured."""
        self._github = github
        self._remote = remote
        self._base, self._tip = base, tip
        self.branch = f"{BRANCH_PREFIX}{name}"
        self._history = github.pulls_from(self.branch)
        self._open = next((pull for pull in self._history if pull.is_open), None)

    @property
    def pending(self) -> Offer | None:
        """The offer that nobody has accepted or refused yet."""
        pull = self._open or next(filter(self._closed_with_its_base, self._history[-1:]), None)
        return _offer_of(pull) if pull else None

    def merged_as(self, sha: str) -> tuple[Pull, Offer] | None:
        merged = (p for p in self._history if p.is_merged and p.merge_commit_sha == sha)
        return next(((pull, _offer_of(pull)) for pull in merged), None)

    def propose(self, proposal: Proposal) -> Standing:
        if refusal := self.refusal(proposal.offer):
            self.withdraw("all that is left to offer was refused before")
            return Standing(
                f"This change is not offered again, since #{refusal.number} was closed without "
                "merging. Reopen that one to take it back."
            )
        tip = self._remote.branch_tip(self.branch)
        if not self._may_replace(tip):
            return self._leave_alone()
        # GitHub does not reopen a pull request whose branch was force-pushed, so this goes first.
        pull = self._open or (self._reopen() if tip else None)
        content = self._remote.local.content
        if tip is None or content(tip) != content(proposal.commit):
            commit = signing.sign(self._github, self._remote, proposal.commit)
            try:
                self._remote.move_branch(self.branch, expected=tip, to=commit)
            except (PushRefused, GitError):
                self.warn_if_outdated()
                raise
            except BranchMoved:
                if self._may_replace(self._remote.branch_tip(self.branch)):
                    raise
                return self._leave_alone()
        return self._describe(pull, proposal)

    def withdraw(self, why: str) -> Standing:
        if self._open is None:
            self.delete_spent_branch()
            return Standing()
        if not self._may_replace(self._remote.branch_tip(self.branch)):
            return Standing(f"#{self._open.number} stays open, since it has a person's commit.")
        offer = replace(_offer_of(self._open), withdrawn=True)
        body = markers.mark(offer, _with_notice(self._open, why))
        self._github.edit_pull(self._open.number, state="closed", body=body)
        self.delete_spent_branch()
        return Standing(f"Closed #{self._open.number}: {why}.")

    def delete_spent_branch(self) -> None:
        if self._history and self._is_spent():
            tip = self._remote.branch_tip(self.branch)
            if tip and self._may_replace(tip):
                try:
                    self._remote.move_branch(self.branch, expected=tip, to=None)
                except PushRefused as refusal:  # a ruleset may forbid deletions
                    log.warning("%s", refusal)

    def warn_if_outdated(self) -> Standing:
        """After a run that decided nothing, the follow-up stays, and says what it lacks."""
        if self._open is None or _offer_of(self._open).sha == self._tip:
            return Standing()
        why = f"it could not be verified on {self._tip}"
        body = markers.mark(_offer_of(self._open), _with_notice(self._open, why))
        if body != self._open.body:
            self._github.edit_pull(self._open.number, body=body)
        return Standing(f"#{self._open.number} is out of date: {why}.")

    def _describe(self, pull: Pull | None, proposal: Proposal) -> Standing:
        base = self._base
        body = markers.mark(proposal.offer, proposal.report)
        if pull is None:
            try:
                pull = self._github.create_pull(self.branch, base, proposal.title, body)
            except Refused as refusal:
                if refusal.status != 403:
                    raise
                return Standing(
                    f"The patch is on the branch `{self.branch}`, but GitHub did not let "
                    f"kernelopt open a pull request: [open it yourself]"
                    f"({self._github.compare_url(base, self.branch)}). For next time, turn on "
                    f'"{CREATION_SETTING}" under Settings → Actions → General, or give '
                    "kernelopt a token that may write pull requests.",
                    undelivered=True,
                )
        if (pull.body, pull.base.name) != (body, base):
            moved = {"base": base} if pull.base.name != base else {}
            pull = self._github.edit_pull(pull.number, title=proposal.title, body=body, **moved)
        return Standing(f"The verified patch and its report are in #{pull.number}.", pull)

    def _reopen(self) -> Pull | None:
        last = self._history[-1] if self._history else None
        if last is None or not last.is_abandoned or not _offer_of(last).withdrawn:
            return None
        try:
            return self._github.edit_pull(last.number, state="open")
        except Refused as refusal:
            log.info("cannot reopen %d, so a new follow-up is opened: %s", last.number, refusal)
            return None

    def _leave_alone(self) -> Standing:
        self.warn_if_outdated()
        return Standing(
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

    def refusal(self, offer: Offer) -> Pull | None:
        """The last follow-up that a person closed, if nothing in `offer` is new since."""
        refused = list(filter(self._is_refused, self._history))
        changes = {change for pull in refused for change in _offer_of(pull).changes}
        return refused[-1] if refused and changes.issuperset(offer.changes) else None

    def _is_spent(self) -> bool:
        """A person who closed a pull request needs its branch to reopen it."""
        return not any(map(self._is_refused, self._history[-1:]))

    def _is_refused(self, pull: Pull) -> bool:
        return pull.is_abandoned and not (
            _offer_of(pull).withdrawn or self._closed_with_its_base(pull)
        )

    def _closed_with_its_base(self, pull: Pull) -> bool:
        return False


def _offer_of(pull: Pull) -> Offer:
    # One that a person opened from the branch has no marker.
    return markers.read(Offer, pull.body) or Offer()


def _with_notice(pull: Pull, why: str) -> str:
    text = markers.text_of(pull.body)
    report = text.partition("\n")[2].lstrip() if text.startswith(_NOTICE) else text
    return f"{_NOTICE}{why}.\n\n{report}"
