"""Plans what a run on a pull request measures. Planning reads code, and runs none."""

import logging
import shlex
from dataclasses import dataclass, replace

from kernelopt.bot.commands import Command
from kernelopt.bot.discovery import changes
from kernelopt.bot.discovery.targets import deduplicate, load_config, select_targets
from kernelopt.bot.github.remote import Remote
from kernelopt.bot.github.resources import Pull
from kernelopt.bot.publish.markers import Offer
from kernelopt.engine.config import Config
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Target

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    config: Config
    targets: tuple[Target, ...]
    reproduce: str

    KEY_FIELDS = "config targets reproduce"

    @property
    def runs_code(self) -> bool:
        return any(not target.skip_reason for target in self.targets)


class Planner:
    def __init__(self, remote: Remote, pull: Pull) -> None:
        self._repo = remote.local
        self._pull = pull
        self._base = remote.fetch(f"refs/heads/{pull.base.name}", "base")
        for sha in (pull.head.sha, pull.tip):
            remote.fetch_commit(sha, pull.number)
        # After a merge the base branch holds the change, so compare with what came before it.
        self._before = self._repo.resolve(f"{pull.tip}^") if pull.is_merged else self._base

    def read_config(self, *, required: bool) -> Config | None:
        """Read the base branch's config, so that a pull request cannot change its own rules.

        Unless it is `required`, a wrong one is an error only if a Python file changed.
        """
        try:
            return load_config(self._repo, self._base)
        except BadInput as error:
            if required:
                raise
            head = self._pull.head.sha
            changed = self._repo.diff(self.find_merge_base(), head)
            if any(change.path.endswith(".py") for change in changed):
                raise
            log.debug("the config is wrong, but no Python file changed: %s", error)
            return None

    def find_merge_base(self) -> str:
        return self._repo.merge_base(self._before, self._pull.head.sha)

    def plan(self, config: Config, command: Command | None, pending: Offer | None) -> Plan:
        tip = self._pull.tip
        changed = changes.find_targets(self._repo, self._before, self._pull.head.sha, config)
        flags = []
        if command and command.competes:
            config = replace(config, settings=replace(config.settings, library_calls="compete"))
            flags = ["--library-calls", "compete"]
        if command is None or not command.paths:
            words = ["--base", self._before[:12], "--head", tip[:12], *flags]
            return Plan(config, changed, shlex.join(["kernelopt", "pr", "--repo", ".", *words]))
        named = select_targets(self._repo, tip, config, command.paths)
        # A run's patch takes the place of the follow-up's, so those models are measured too.
        offered = [target for target in changed if pending and pending.may_cover(target.path)]
        targets = deduplicate([*named, *offered])
        lines = dict.fromkeys(line for target in targets for line in target.commands)
        steps = [
            ["git", "checkout", tip[:12]],
            *(["kernelopt", "optimize", t.name, *flags] for t in targets if not t.commands),
            *(["kernelopt", "optimize", *flags, "--", line] for line in lines),
        ]
        return Plan(config, targets, " && ".join(map(shlex.join, steps)))
