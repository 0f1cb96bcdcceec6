"""Publishes a run's patch as a follow-up: a pull request on top of the source pull request."""

from collections.abc import Callable

from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.remote import Remote
from kernelopt.bot.github.resources import Pull, parse_time
from kernelopt.bot.publish.branch import BRANCH_PREFIX, OfferBranch, OfferStatus
from kernelopt.bot.publish.conversation import Conversation
from kernelopt.bot.publish.markers import Offer
from kernelopt.bot.publish.verified_run import VerifiedRun, find_undecided
from kernelopt.engine.core.errors import BadInput, KerneloptError
from kernelopt.engine.core.types import Result


class FollowUp(OfferBranch):
    """The follow-up of a source pull request lives on the branch `kernelopt/pr-NUMBER`."""

    def __init__(self, github: GitHub, remote: Remote, source: Pull) -> None:
        name = github.qualify_branch(f"pr-{source.number}")
        super().__init__(github, remote, name, source.tip_branch, source.tip)
        self._source = source

    def clean_up(self, what_happened: str) -> None:
        """Withdraw what earlier runs left, and stay silent if there were none."""
        source = self._source
        note = self.withdraw(f"#{source.number} {what_happened}").note
        if (conversation := Conversation(self._github, source.number)).read_state():
            conversation.say(source.tip, "unsettled", f"This pull request {what_happened}", note)

    def _is_unused(self) -> bool:
        """Return False while the source is open, since a gain may come back and reopen it."""
        return not self._source.is_open

    def _was_closed_with_base(self, pull: Pull) -> bool:
        """Return whether deleting the source's branch closed it, which is no refusal."""
        source = self._source
        return bool(
            pull.is_abandoned
            and pull.base.name == source.head.name
            and pull.closed_at
            and source.closed_at
            and parse_time(pull.closed_at) >= parse_time(source.closed_at)
        )


def find_source(github: GitHub, sha: str) -> Pull:
    """Return the pull request whose head or merge commit is `sha`."""
    for pulls in (github.list_pulls("open"), github.list_recently_closed()):
        found = [
            pull
            for pull in pulls
            if pull.tip == sha
            and not pull.is_abandoned
            and not pull.head.name.startswith(BRANCH_PREFIX)
        ]
        if len(found) > 1:
            numbers = " and ".join(str(pull.number) for pull in found)
            raise BadInput(f"pull requests {numbers} are all at {sha:.12}: choose one with --pr")
        if found:
            return found[0]
    raise BadInput(
        f"no pull request in {github.repository} is at {sha:.12}, which this run measured: "
        "push that commit and open one, or measure the new head"
    )


def update(github: GitHub, remote: Remote, source: Pull, run: VerifiedRun) -> OfferStatus:
    """Open, update or withdraw the follow-up, idempotently. `source` must be freshly read."""
    follow_up = FollowUp(github, remote, source)
    if not run.patch:
        if _is_gain_gone(follow_up.pending, run.result):
            return follow_up.withdraw(f"there is no gain on {source.tip}")
        return follow_up.warn_if_outdated()
    if not run.diff:
        return follow_up.withdraw("its patch is in the branch already")
    if source.is_fork and not source.is_merged:
        return OfferStatus("This is a fork, so the patch is below.", undelivered=True)
    footer = (
        f"Follows #{source.number}, and was verified on {source.tip}. "
        "Close it without merging, and this change is not offered again."
    )
    what = "Faster kernels for" if run.result.improved else "Retire stale kernels after"
    title = github.qualify_title(f"{what} #{source.number}")
    offer = Offer.from_result(run.result)
    return follow_up.propose(run.commit, title, run.render_follow_up(footer), offer)


def attempt(update: Callable[[], OfferStatus]) -> OfferStatus:
    """Run an update of the follow-up. Its failure is returned, so that the result outlives it."""
    try:
        return update()
    except (KerneloptError, OSError) as error:
        note = "The follow-up could not be published. The cause and the result are below."
        return OfferStatus(note, undelivered=True, failure=error)


def _is_gain_gone(offer: Offer | None, result: Result) -> bool:
    """Return whether all of the offer's targets were decided, in a run that has no patch."""
    return offer is not None and not any(offer.may_cover(t.path) for t in find_undecided(result))
