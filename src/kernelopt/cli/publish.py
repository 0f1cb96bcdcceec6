"""`kernelopt publish` opens or updates the follow-up from a finished run."""

import argparse
import os
from pathlib import Path

from kernelopt.bot.github import credentials
from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.remote import Remote
from kernelopt.bot.github.resources import REPOSITORY_NAME
from kernelopt.bot.publish import follow_up
from kernelopt.bot.publish.conversation import Conversation
from kernelopt.bot.publish.verified_run import VerifiedRun
from kernelopt.cli import output
from kernelopt.engine import report
from kernelopt.engine.core import temporary
from kernelopt.engine.core.errors import BadInput, CouldNotRun
from kernelopt.engine.store.rundir import RunDirectory


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It reads GITHUB_TOKEN, and for a server other than github.com, "
        "GITHUB_API_URL or GITHUB_SERVER_URL."
    )
    add = parser.add_argument
    add("directory", metavar="RUN_DIR", type=Path, help="a finished run of `kernelopt pr`")
    add("--repository", metavar="OWNER/NAME", help="where to publish (default: GITHUB_REPOSITORY)")
    add("--pr", metavar="N", type=int, help="the source (default: the one at the measured commit)")


def run(args: argparse.Namespace) -> int:
    directory = RunDirectory(args.directory)
    result, patch = directory.read_result(), directory.read_patch()
    is_searched = any(target.outcome in ("improved", "kept") for target in result.targets)
    if not (patch or is_searched or any(each.ratio for each in result.comparisons.values())):
        print(f"Nothing was measured, so nothing is published. {report.render_headline(result)}.")
        return 0
    if result.head_sha is None:
        raise BadInput(f"{directory.path} did not measure a commit: make it with `kernelopt pr`")
    repository = args.repository or os.environ.get("GITHUB_REPOSITORY", "")
    if not REPOSITORY_NAME.fullmatch(repository):
        raise BadInput("name the repository as OWNER/NAME, in --repository or GITHUB_REPOSITORY")
    github, sha = GitHub(credentials.require(os.environ), repository), result.head_sha
    source = github.get_pull(args.pr) if args.pr else follow_up.find_source(github, sha)
    if source.is_abandoned or source.tip != sha:
        now = "closed" if source.is_abandoned else f"at {source.tip:.12}"
        raise BadInput(f"this run measured {sha:.12}, and pull request {source.number} is {now}")
    with temporary.folder() as folder:
        remote = Remote(github, folder, shallow=True)
        if patch:
            remote.fetch_commit(sha, source.number)
        verified = VerifiedRun(remote.local, sha, result, patch)
        publication = verified.describe(
            follow_up.attempt(lambda: follow_up.update(github, remote, source, verified))
        )
    if publication.failure:
        output.progress(f"kernelopt: {publication.failure}")
    Conversation(github, source.number).set_sticky(publication.state, publication.comment)
    output.say(publication.comment.partition("\n")[0].replace("**", ""))
    output.say((publication.follow_up or source).html_url)
    return CouldNotRun.exit_code if publication.failure else 0
