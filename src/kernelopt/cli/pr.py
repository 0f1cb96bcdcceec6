"""`kernelopt pr` does the bot's job on a local repository."""

import argparse
import shlex
from dataclasses import replace
from pathlib import Path

from kernelopt.bot.discovery import changes
from kernelopt.bot.discovery.targets import deduplicate, find_config, load_config
from kernelopt.bot.git.repository import GitError, Repository
from kernelopt.bot.pipeline.base import export_base
from kernelopt.cli import flags, output, paths
from kernelopt.engine import optimize, report
from kernelopt.engine.config import Config
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.core.logs import ignoring
from kernelopt.engine.core.types import Job, Target
from kernelopt.engine.processes.workspace import default_tuning_cache
from kernelopt.engine.store.rundir import RunDirectory


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--repo", metavar="DIR", type=Path, default=Path(), help="the repository (default: here)")
    add("--base", metavar="REF", help="the branch that the change is meant for")
    add("--head", metavar="REF", default="HEAD", help="the change (default: HEAD)")
    add("--list", action="store_true", help="only name the targets; none of their code is run")
    add("--resume", metavar="DIR", type=Path, help="go on with an unfinished run of this change")
    switch = argparse.BooleanOptionalAction
    add("--compare", action=switch, help="whether to time the change against its merge base")
    add("--search", action=switch, help="whether to search for faster kernels")
    flags.add_search_flags(parser)


def run(args: argparse.Namespace) -> int:
    repo = Repository.discover(args.repo)
    head = repo.resolve(args.head)
    resumed = paths.resume_run_directory(args) if args.resume else None
    earlier = _read_earlier_job(resumed, head) if resumed else None
    if args.base:
        base = repo.resolve(args.base)
        config, targets = _discover(repo, base, head)
        settings = (earlier or config).settings
        command, merge_base = _format_command(args, base, head), repo.merge_base(base, head)
    elif earlier:
        targets, settings, command = earlier.targets, earlier.settings, earlier.reproduce
        config, merge_base = Config(), earlier.base.sha if earlier.base else ""
    else:
        raise BadInput("give --base REF, the branch that the change is meant for")
    if not targets and head == repo.find("HEAD") and (repo.path / ".git").exists():
        output.progress("Only commits are compared: commit your change first, if you have not.")
    if args.list:
        return _list(repo, head, targets, args.json)
    settings = flags.read_settings(args, settings)
    config = _read_switches(args, config, earlier)
    if earlier:
        host = flags.read_resumed_host(args, earlier.host, repo.path)
    else:
        host = flags.read_host(args, repo.path)
    host = replace(host, memory=str(default_tuning_cache(repo.path)))
    name = _name_head(repo, args.head, head)
    directory = resumed or paths.create_run_directory(args)
    if targets:
        output.announce(directory)
    compared_with = merge_base if config.compare and targets else None
    with repo.export(head) as root, export_base(repo, compared_with, config.max_slowdown) as old:
        job = Job(str(root), targets, settings, host, head, command)
        job = replace(job, base=old, searches=config.search)
        result = optimize.run(job, directory, output.progress)
    branch = refusal = None
    has_change = result.improved or result.retired
    if has_change and not any(target.outcome == "paused" for target in result.targets):
        try:
            branch = _make_branch(repo, f"kernelopt/{name}", head, directory)
        except CouldNotRun as error:
            refusal = error
    exit_code = output.finish(result, directory, args, branch=branch)
    if refusal:
        raise CouldNotRun(f"{refusal}. The verified patch is in {directory.diff}")
    if branch and not args.json:
        output.say(f"Branch: {branch}")
    return exit_code


def _read_switches(args: argparse.Namespace, config: Config, earlier: Job | None) -> Config:
    """Return the config, with what a resumed run or the flags say about comparing and searching."""
    if earlier:
        limit = earlier.base.max_slowdown if earlier.base else config.max_slowdown
        config = replace(
            config, compare=bool(earlier.base), search=earlier.searches, max_slowdown=limit
        )
    given = {name: getattr(args, name) for name in ("compare", "search")}
    config = replace(config, **{name: on for name, on in given.items() if on is not None})
    if config.compare and not args.base and not (earlier and earlier.base):
        raise BadInput("--compare needs --base REF, since that run had no comparison")
    if not (config.compare or config.search):
        raise BadInput("with neither the comparison nor the search, there is nothing to do")
    return config


def _read_earlier_job(directory: RunDirectory, head: str) -> Job:
    job = directory.read_job()
    if job.head_sha != head:
        was = f"commit {job.head_sha:.12}" if job.head_sha else "no commit"
        raise BadInput(f"{directory.path} is a run on {was}, and --head is {head:.12}")
    return job


def _discover(repo: Repository, base: str, head: str) -> tuple[Config, tuple[Target, ...]]:
    """Return the base's config, as the bot does, and the targets. Here the head may add some."""
    at_base, at_head = find_config(repo, base), find_config(repo, head)
    config = at_base or at_head or Config()
    proposed = at_head.targets if at_head else ()
    earlier = load_config(repo, repo.merge_base(base, head)) if at_base else Config()
    old_names = {target.name for target in (*earlier.targets, *(at_base or earlier).targets)}
    added = [target for target in proposed if target.name not in old_names]
    if at_base and at_head and at_head not in (at_base, earlier):
        output.progress(
            "The head changes the config. Targets that it adds count here; "
            "all else comes from the base."
        )
        config = replace(config, targets=(*config.targets, *added))
    # A misspelled path would otherwise be silent for ever, since no change can reach it.
    missing = [target for target in proposed if _is_missing(repo, head, target)]
    return config, deduplicate([*changes.find_targets(repo, base, head, config), *added, *missing])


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
        output.print_json(targets=listed)
    else:
        for target in targets:
            output.say(target.name)
            if target.skip_reason:
                output.progress(f"  skipped: {target.skip_reason}")
        if not targets:
            output.progress("The change reaches no model or kernel.")
    if missing := [target.path for target in targets if _is_missing(repo, head, target)]:
        raise BadInput(f"the config names {', '.join(missing)}, which the head does not have")
    return 0


def _name_head(repo: Repository, ref: str, sha: str) -> str:
    """Return the branch or tag that `ref` stands for, without its remote, or the short SHA."""
    full, options = "", ("--verify", "--symbolic-full-name", "--end-of-options")
    with ignoring(f"naming a branch after {ref}", GitError):
        full = repo.run_text("rev-parse", *options, ref)
    name = full.split("/", 3 if full.startswith("refs/remotes/") else 2)[-1]
    return name if full.startswith("refs/") else sha[:12]


def _format_command(args: argparse.Namespace, base: str, head: str) -> str:
    words = ["kernelopt", "pr", "--repo", ".", "--base", base[:12], "--head", head[:12]]
    return shlex.join([*words, *flags.list_search_flags(args)])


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
