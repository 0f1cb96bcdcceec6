"""One repository of the fake GitHub: a real bare repository, and its pull requests as JSON."""

import itertools
import subprocess
import time

from tests.support.project import READER, git

_ids = itertools.count(1000)


class Refusal(Exception):
    def __init__(self, status, message, headers=None):
        self.status, self.message, self.headers = status, message, headers or {}


def now(offset_s=0):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + offset_s))


def user(login):
    return {"login": login, "type": "Bot" if login.endswith("[bot]") else "User"}


class FakeRepository:
    def __init__(self, root, full_name, server_url):
        self.full_name = full_name
        self.folder = root / f"{full_name}.git"
        self.fork_name = f"{READER}/{full_name.partition('/')[2]}"
        self.fork_folder = root / f"{self.fork_name}.git"
        self.url = f"{server_url}/{full_name}"
        self.pulls, self.comments, self.checks = {}, {}, {}
        self.reactions = set()
        self.created_comments = []  # also those that were deleted since
        git(root, "init", "--quiet", "--bare", "--template=", "--initial-branch=main", self.folder)

    def pull(self, number):
        if number not in self.pulls:
            raise Refusal(404, "Not Found")
        return self.pulls[number]

    def create_pull(self, author, head, base, title, body=None, draft=False):
        owner, _, branch = head.rpartition(":")
        origin = {"full_name": self.fork_name if owner == READER else self.full_name}
        for other in self.pulls.values():
            if (other["state"], other["head"]["ref"]) == ("open", branch):
                raise Refusal(422, f"A pull request already exists for {head}.")
        number = len(self.pulls) + 1
        pull = {
            "number": number,
            "state": "open",
            "title": title,
            "body": body,
            "draft": draft,
            "labels": [],
            "comments": 0,
            "user": user(author),
            "html_url": f"{self.url}/pull/{number}",
            "updated_at": now(),
            "head": {"ref": branch, "sha": "", "repo": origin},
            "base": {"ref": base, "sha": self._tip(base), "repo": {"full_name": self.full_name}},
        }
        if not self._follow_branch(pull) or not pull["base"]["sha"]:
            raise Refusal(422, "Validation Failed")
        self.pulls[number] = pull
        return pull

    def edit_pull(self, number, state=None, base=None, **fields):
        pull = self.pull(number)
        if (pull["state"], state) == ("closed", "open"):
            moved = self._tip(pull["head"]["ref"]) != pull["head"]["sha"]
            if moved or pull.get("merged_at") or not self._tip(pull["base"]["ref"]):
                raise Refusal(422, "state cannot be changed. The branch was force-pushed.")
        if state and state != pull["state"]:
            pull |= {"state": state, "closed_at": now() if state == "closed" else None}
        if base:
            pull["base"] |= {"ref": base, "sha": self._tip(base)}
        pull |= {**fields, "updated_at": now()}
        return pull

    def merge(self, number, method):
        pull = self.pull(number)
        base, head = self._tip(pull["base"]["ref"]), pull["head"]["sha"]
        tree = git(self.folder, "merge-tree", "--write-tree", base, head)
        parents = ["-p", base] if method == "squash" else ["-p", base, "-p", head]
        commit = git(self.folder, "commit-tree", *parents, "-m", "Merge", tree)
        git(self.folder, "update-ref", f"refs/heads/{pull['base']['ref']}", commit)
        self.edit_pull(number, "closed", merged_at=now(), merge_commit_sha=commit)

    def follow_branches(self):
        """After a push. Deleting a branch closes the pull requests from it and into it."""
        for pull in self.pulls.values():
            if pull["state"] == "open" and not (
                self._follow_branch(pull) and self._tip(pull["base"]["ref"])
            ):
                self.edit_pull(pull["number"], "closed")

    def create_comment(self, number, author, body):
        self.pull(number).update(updated_at=now(), comments=self.pull(number)["comments"] + 1)
        comment = {"id": next(_ids), "body": body, "user": user(author), "created_at": now()}
        comment["updated_at"] = now()
        comment["html_url"] = f"{self.url}/pull/{number}#issuecomment-{comment['id']}"
        self.comments[comment["id"]] = (number, comment)
        self.created_comments.append((number, author, body))
        return comment

    def comment(self, comment_id):
        if comment_id not in self.comments:
            raise Refusal(404, "Not Found")
        return self.comments[comment_id][1]

    def create_check(self, **fields):
        check = {"id": next(_ids), "output": {"annotations_count": 0}, **fields}
        self.checks[check["id"]] = check
        return check

    def refuse_pushes(self, message):
        """As a ruleset does, for the bot's branches."""
        hook = self.folder / "hooks" / "update"
        hook.parent.mkdir(exist_ok=True)
        hook.write_text(f"#!/bin/sh\ncase $1 in */kernelopt/*) echo '{message}'; exit 1;; esac\n")
        hook.chmod(0o755)
        return hook

    def store(self, kind, content):
        return self._plumb("hash-object", "-t", kind, "-w", "--stdin", stdin=content)

    def create_tree(self, base_tree, tree):
        self._plumb("read-tree", base_tree)
        for entry in tree:
            sha = entry["sha"] if "sha" in entry else self.store("blob", entry["content"].encode())
            line = f"{entry['mode'] if sha else 0} {sha or '0' * 40}\t{entry['path']}\n"
            self._plumb("update-index", "--index-info", stdin=line.encode())
        return self._plumb("write-tree")

    def create_commit(self, author, message, tree, parents):
        """Signed, after a fashion, if an App asks for it."""
        when = f"{int(time.time())} +0000"
        lines = [f"tree {tree}", *(f"parent {parent}" for parent in parents)]
        lines += [f"author {author} <{author}@example.invalid> {when}"]
        lines += [f"committer GitHub <noreply@github.com> {when}"]
        is_signed = user(author)["type"] == "Bot"
        lines += ["gpgsig by GitHub"] * is_signed
        sha = self.store("commit", "\n".join([*lines, "", message]).encode())
        return {"sha": sha, "verification": {"verified": is_signed}}

    def _plumb(self, *arguments, stdin=b""):
        command = ["git", "-C", self.folder, *arguments]
        return subprocess.check_output(command, input=stdin).decode().strip()

    def _follow_branch(self, pull):
        is_fork = pull["head"]["repo"]["full_name"] != self.full_name
        origin = self.fork_folder if is_fork else self.folder
        sha = self._tip(pull["head"]["ref"], origin)
        if sha and sha != pull["head"]["sha"]:
            ref = f"refs/pull/{pull['number']}/head"
            update = ("fetch", origin, f"+{sha}:{ref}") if is_fork else ("update-ref", ref, sha)
            git(self.folder, *update)
            pull["head"]["sha"] = sha
            pull["updated_at"] = now()
        return sha

    def _tip(self, branch, folder=None):
        # A push writes loose refs, and nothing here packs them.
        ref = (folder or self.folder) / "refs" / "heads" / branch
        return ref.read_text().strip() if ref.is_file() else None
