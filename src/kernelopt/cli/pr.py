"""`kernelopt pr`: the bot's job on a local repository."""

import argparse
import json
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kernelopt.bot.discovery import changes
from kernelopt.bot.discovery.targets import find_config, load_config
from kernelopt.bot.git.repository import GitError, Repository
from kernelopt.cli import shared
from kernelopt.engine import optimize, report
from kernelopt.engine.config import Config
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.types import SCHEMA, Job, Result, Target
from kernelopt.engine.processes.workspace import default_tuning_cache
from kernelopt.engine.store.rundir import RunDirectory

Engine = Callable[[Job, RunDirectory, Callable[[str], None]], Result]


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--repo", metavar="DIR", type=Path, default=Path(), help="the repository (default: here)")
    add("--base", metavar="REF", help="the branch that the change is meant for")
    add("--head", metavar="REF", default="HEAD", help="the change (default: HEAD)")
    add("--list", action="store_true", help="only name the targets; none of their code is run")
    add("--resume", metavar="DIR", type=Path, help="go on with an unfinished run of this change")
    shared.add_search_flags(parser)


def run(arguments: argparse.Namespace, engine: Engine = optimize.run) -> int:
    repo = Repository.discover(arguments.repo)
    head = repo.resolve(arguments.head)
    resumed = shared.resumed_run_directory(arguments) if arguments.resume else None
    earlier = _earlier_job(resumed, head) if resumed else None
    if arguments.base:
        base = repo.resolve(arguments.base)
        config, targets = _discover(repo, base, head)
        settings = (earlier or config).settings
        command = _command(arguments, base, head)
    elif earlier:
        targets, settings, command = earlier.targets, earlier.settings, earlier.reproduce
    else:
        raise BadInput("give --base REF, the branch that the change is meant for")
    if not targets and head == repo.find("HEAD") and (repo.path / ".git").exists():
        shared.progress("Only commits are compared: commit your change first, if you have not.")
    if arguments.list:
        return _list(repo, head, targets, arguments.json)
    settings = shared.settings_from(arguments, settings)
    host = shared.resumed_host(arguments, earlier.host) if earlier else shared.host_from(arguments)
    host = replace(host, memory=str(default_tuning_cache(repo.path)))
    name = _head_name(repo, arguments.head, head)
    directory = resumed or shared.new_run_directory(arguments)
    if targets:
        shared.announce(directory)
    with repo.export(head) as root:
        job = Job(str(root), targets, settings, host, head, command)
        result = engine(job, directory, shared.progress)
    branch = refusal = None
    has_change = result.improved or result.retired
    if has_change and not any(target.outcome == "paused" for target in result.targets):
        try:
            branch = _make_branch(repo, f"kernelopt/{name}", head, directory)
        except CouldNotRun as error:
            refusal = error
    exit_code = shared.finish(result, directory, arguments, {"branch": branch})
    if refusal:
        raise CouldNotRun(f"{refusal}. The verified patch is in {directory.diff}")
    if branch and not arguments.json:
        shared.say(f"Branch: {branch}")
    return exit_code


def _earlier_job(directory: RunDirectory, head: str) -> Job:
    job = directory.read_job()
    if job.head_sha != head:
        was = f"commit {job.head_sha:.12}" if job.head_sha else "no commit"
        raise BadInput(f"{directory.path} is a run on {was}, and --head is {head:.12}")
    return job


def _discover(repo: Repository, base: str, head: str) -> tuple[Config, tuple[Target, ...]]:
    """The base's config rules, as for the bot. Here the head is trusted to add targets, too."""
    at_base, at_head = find_config(repo, base), find_config(repo, head)
    config = at_base or at_head or Config()
    proposed = at_head.targets if at_head else ()
    earlier = load_config(repo, repo.merge_base(base, head)) if at_base else Config()
    old_names = {target.name for target in (*earlier.targets, *(at_base or earlier).targets)}
    added = [target for target in proposed if target.name not in old_names]
    if at_base and at_head and at_head not in (at_base, earlier):
        shared.progress(
            "The head changes the config. Targets that it adds count here; "
            "all else comes from the base."
        )
        config = replace(config, targets=(*config.targets, *added))
    # A misspelled path would otherwise be silent for ever, since no change can reach it.
    missing = [target for target in proposed if _is_missing(repo, head, target)]
    targets = (*changes.find_targets(repo, base, head, config), *added, *missing)
    return config, tuple({target.name: target for target in targets}.values())


def _is_missing(repo: Repository, sha: str, target: Target) -> bool:
    is_named = not target.skip_reason and not target.is_command  # a command's path is a guess
    return is_named and not repo.list_entries(sha, target.path)


def _list(repo: Repository, head: str, targets: tuple[Target, ...], as_json: bool) -> int:
    if as_json:
        listed = [
            {"name": target.name, "path": target.path, "kind": target.kind}
            | ({"outcome": "skipped", "reason": target.skip_reason} if target.skip_reason else {})
            for target in targets
        ]
        print(json.dumps({"schema": SCHEMA, "targets": listed}, indent=1))
    else:
        for target in targets:
            shared.say(target.name)
            if target.skip_reason:
                shared.progress(f"  skipped: {target.skip_reason}")
        if not targets:
            shared.progress("The change reaches no model or kernel.")
    if missing := [target.path for target in targets if _is_missing(repo, head, target)]:
        raise BadInput(f"the config names {', '.join(missing)}, which the head does not have")
    return 0


def _head_name(repo: Repository, ref: str, sha: str) -> str:
    """The branch or tag that `ref` stands for, without its remote; or else the short SHA."""
    try:
        full = repo.run_text(
            "rev-parse", "--verify", "--symbolic-full-name", "--end-of-options", ref
        )
    except GitError:
        full = ""
    name = full.split("/", 3 if full.startswith("refs/remotes/") else 2)[-1]
    return name if full.startswith("refs/") else sha[:12]


def _command(arguments: argparse.Namespace, base: str, head: str) -> str:
    words = ["kernelopt", "pr", "--repo", ".", "--base", base[:12], "--head", head[:12]]
    for flag in ("budget", "min-speedup", "library-calls", "llm"):
        if value := getattr(arguments, flag.replace("-", "_")):
            words += [f"--{flag}", value]
    return shlex.join(words)


def _make_branch(repo: Repository, branch: str, head: str, directory: RunDirectory) -> str:
    ref = f"refs/heads/{branch}"
    previous = repo.find(ref)
    if previous and not repo.is_bot_commit(previous):
        raise CouldNotRun(f"{branch} has a commit that is not kernelopt's, so it was left alone")
    if repo.run_text("for-each-ref", "--format=%(worktreepath)", ref):
        raise CouldNotRun(f"{branch} is checked out, so it was left alone")
    message = report.render_commit_message(directory.read_result())
    commit = repo.commit_patch(head, directory.read_patch(), message)
    # With the old value, git refuses if someone has committed there since we looked.
    repo.run("update-ref", "-m", "kernelopt pr", ref, commit, previous or "")
    return branch
