"""Gets GitHub to sign the bot's commit, since a protected branch may require signatures.

GitHub signs a commit that an App or a workflow makes through its API without naming an author.
"""

import base64
import logging

from kernelopt.bot.git.repository import GitError, Repository
from kernelopt.bot.github.api import Refused, Unavailable
from kernelopt.bot.github.client import GitHub
from kernelopt.bot.github.remote import Remote

log = logging.getLogger(__name__)


def sign(github: GitHub, remote: Remote, commit: str) -> str:
    """Return a signed commit with the same tree and parent, or `commit` if none can be had."""
    repo = remote.local
    parent = repo.resolve(f"{commit}^")
    try:
        entries = _upload_changes(github, repo, parent, commit)
        tree = github.create_tree(repo.run_text("rev-parse", f"{parent}^{{tree}}"), entries)
        if signed := github.create_signed_commit(repo.seal_message(commit), tree, parent):
            remote.fetch(signed, "signed")
            if repo.identify(signed) == repo.identify(commit) and repo.is_bot_commit(signed):
                return signed
            log.warning("the commit is unsigned, since GitHub's copy of it differs")
    except (Refused, Unavailable, GitError) as error:  # Gitea has no such API
        log.info("the commit is unsigned: %s", error)
    return commit


def _upload_changes(
    github: GitHub, repo: Repository, parent: str, commit: str
) -> list[dict[str, str | None]]:
    """Return the tree entries that differ. Text goes inline, which saves a request for each."""
    before, after = repo.list_entries(parent), repo.list_entries(commit)
    written = {path: entry for path, entry in after.items() if before.get(path) != entry}
    entries: list[dict[str, str | None]] = [
        {"path": path, "mode": before[path].mode, "type": "blob", "sha": None}
        for path in sorted(before.keys() - after.keys())
    ]
    for path, content in zip(written, repo.read_blobs(written.values()), strict=True):
        try:
            source = {"content": content.decode()}
        except UnicodeDecodeError:
            source = {"sha": github.create_blob(base64.b64encode(content).decode())}
        entries.append({"path": path, "mode": written[path].mode, "type": "blob", **source})
    return entries
