"""The follow-up of one source pull request."""

from kernelopt.bot.github.repository import GitHub
from kernelopt.bot.github.resources import Pull, seconds
from kernelopt.bot.publish.branch import OfferBranch
from kernelopt.bot.publish.markers import Sticky
from kernelopt.bot.publish.remote import Remote
from kernelopt.bot.publish.thread import Thread, sentence


class FollowUp(OfferBranch):
    def __init__(self, github: GitHub, remote: Remote, source: Pull) -> None:
        name = github.suffixed(f"pr-{source.number}")
        super().__init__(github, remote, name, source.tip_branch, source.tip)
        self._source = source

    def wind_up(self, what_happened: str) -> None:
        """Take back what earlier runs left, and stay silent if there were none."""
        source, thread = self._source, Thread(self._github, self._source.number)
        standing = self.withdraw(f"#{source.number} {what_happened}")
        if thread.state():
            text = sentence(source.tip, f"This pull request {what_happened}", standing.note)
            thread.set_sticky(Sticky(source.tip, "unsettled"), text)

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
