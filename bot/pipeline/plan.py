"""What a run on a pull request measures. This reads code, and runs none."""

import shlex
from dataclasses import dataclass

from kernelopt.bot.commands import Command
from kernelopt.bot.discovery import changes
from kernelopt.bot.discovery.targets import load_config, select_targets
from kernelopt.bot.github.remote import Remote
from kernelopt.bot.github.resources import Pull
from kernelopt.bot.publish.markers import Offer
from kernelopt.engine.config import Config
from kernelopt.engine.core.types import Target


@dataclass(frozen=True)
class Plan:
    config: Config
    targets: tuple[Target, ...]
    reproduce: str

    KEY_FIELDS = "config targets reproduce"


class Planner:
    def __init__(self, remote: Remote, pull: Pull) -> None:
        self._repo = remote.local
        self._pull = pull
        self._base = remote.fetch(f"refs/heads/{pull.base.name}", "base")
        for sha in (pull.head.sha, pull.tip):
            remote.fetch_commit(sha, pull.number)
        # After a merge the base branch holds the change, so compare with what came before it.
        self._before = self._repo.resolve(f"{pull.tip}^") if pull.is_merged else self._base

    @property
    def changes_python(self) -> bool:
        head = self._pull.head.sha
        changed = self._repo.diff(self._repo.merge_base(self._before, head), head)
        return any((change.new or change.old or "").endswith(".py") for change in changed)

    def config(self) -> Config:
        """From the base branch, so that a pull request cannot change the rules that judge it."""
        return load_config(self._repo, self._base)

    def plan(self, config: Config, command: Command | None, pending: Offer | None) -> Plan:
        tip = self._pull.tip
        changed = changes.find_targets(self._repo, self._before, self._pull.head.sha, config)
        if command is None or not command.paths:
            words = ["--base", self._before[:12], "--head", tip[:12]]
            return Plan(config, changed, shlex.join(["kernelopt", "pr", "--repo", ".", *words]))
        named = select_targets(self._repo, tip, config, command.paths)
        # A run's patch takes the place of the follow-up's, so those models are measured too.
        offered = [target for target in changed if pending and pending.may_cover(target.path)]
        targets = {target.name: target for target in (*named, *offered)}
        lines = dict.fromkeys(line for target in targets.values() for line in target.commands)
        steps = [
            ["git", "checkout", tip[:12]],
            *(["kernelopt", "optimize", t.name] for t in targets.values() if not t.commands),
            *(["kernelopt", "optimize", "--", line] for line in lines),
        ]
        return Plan(config, tuple(targets.values()), " && ".join(map(shlex.join, steps)))
