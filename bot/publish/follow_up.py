"""The follow-up of one source pull request."""

from collections.abc import Callable

from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.remote import Remote
from kernelopt.bot.github.resources import Pull, seconds
from kernelopt.bot.publish.branch import BRANCH_PREFIX, OfferBranch, Proposal, Standing
from kernelopt.bot.publish.conversation import Conversation, sentence
from kernelopt.bot.publish.markers import Offer, Sticky
from kernelopt.bot.publish.verified_run import REPORT_LIMIT, VerifiedRun, find_undecided
from kernelopt.engine import report
from kernelopt.engine.core.errors import BadInput, KerneloptError
from kernelopt.engine.core.types import Result


class FollowUp(OfferBranch):
    def __init__(self, github: GitHub, remote: Remote, source: Pull) -> None:
        name = github.suffixed(f"pr-{source.number}")
        super().__init__(github, remote, name, source.tip_branch, source.tip)
        self._source = source

    def wind_up(self, what_happened: str) -> None:
        """Take back what earlier runs left, and stay silent if there were none."""
        source, conversation = self._source, Conversation(self._github, self._source.number)
        standing = self.withdraw(f"#{source.number} {what_happened}")
        if conversation.state():
            text = sentence(source.tip, f"This pull request {what_happened}", standing.note)
            conversation.set_sticky(Sticky(source.tip, "unsettled"), text)

    def _is_spent(self) -> bool:
        """While the source is open a gain may come back, and reopening needs the branch."""
        return not self._source.is_open

    def _closed_with_its_base(self, pull: Pull) -> bool:
        """Deleting the source's branch closes what is stacked on it. Nobody refused anything."""
        source = self._source
        return bool(
            pull.is_abandoned
            and pull.base.name == source.head.name
            and pull.closed_at
            and source.closed_at
            and seconds(pull.closed_at) >= seconds(source.closed_at)
        )


def find_source(github: GitHub, sha: str) -> Pull:
    """The pull request whose head, or whose merge, is this commit."""
    for pulls in (github.pulls("open"), github.recently_closed()):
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


def update(github: GitHub, remote: Remote, source: Pull, run: VerifiedRun) -> Standing:
    """`source` must have been read just now, at the run's commit. Twice changes nothing more."""
    follow_up = FollowUp(github, remote, source)
    if not run.patch:
        if _gain_is_gone(follow_up.pending, run.result):
            return follow_up.withdraw(f"there is no gain on {source.tip}")
        return follow_up.warn_if_outdated()
    if not run.diff:
        return follow_up.withdraw("its patch is in the branch already")
    if source.is_fork and not source.is_merged:
        return Standing("This is a fork, so the patch is below.", undelivered=True)
    intro = (
        f"Follows #{source.number}, and was verified on {source.tip}. "
        "Close it without merging, and this change is not offered again."
    )
    what = "Faster kernels for" if run.result.improved else "Retire stale kernels after"
    return follow_up.propose(
        Proposal(
            run.commit,
            title=github.labelled(f"{what} #{source.number}"),
            report=f"{report.render(run.result, limit=REPORT_LIMIT)}\n{intro}",
            offer=Offer.of(run.result),
        )
    )


def attempt(update: Callable[[], Standing]) -> Standing:
    """Run an update of the follow-up. Its failure is returned, so that the result outlives it."""
    try:
        return update()
    except (KerneloptError, OSError) as error:
        note = "The follow-up could not be published. The cause and the result are below."
        return Standing(note, undelivered=True, failure=error)


def _gain_is_gone(offer: Offer | None, result: Result) -> bool:
    """Not when one of the offer's own targets could not be run or measured."""
    return offer is not None and not any(offer.may_cover(t.path) for t in find_undecided(result))
