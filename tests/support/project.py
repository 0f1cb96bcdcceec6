"""A repository on Gitea or on the fake GitHub, and what people do to it."""

import os
import subprocess
import uuid

import requests

from tests.support import openapi, recorded
from tests.support.servers import wait_for

WRITER, READER, BOT = "writer", "reader", "optimizer"

_GIT_ENVIRONMENT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_TERMINAL_PROMPT": "0",
    **{f"GIT_{role}_NAME": WRITER for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": f"{WRITER}@example.invalid" for role in ("AUTHOR", "COMMITTER")},
}


def git(folder, *arguments):
    command = ["git", "-C", folder, *arguments]
    done = subprocess.run(command, env=os.environ | _GIT_ENVIRONMENT, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().removesuffix("\n")


def bot_environment(forge):
    return {
        "GITHUB_API_URL": forge.bot_api_url,
        "GITHUB_SERVER_URL": forge.server_url,
        "GITHUB_TOKEN": forge.tokens[BOT],
    }


class Project:
    def __init__(self, forge, folder, name=None):
        self.forge = forge
        self.name = name or f"models-{uuid.uuid4().hex[:8]}"
        self.repository = f"{WRITER}/{self.name}"
        self.clone = folder / self.name
        forge.create_repository(self.name)
        git(folder, "init", "--quiet", "--initial-branch=main", self.name)

    def url(self, user=WRITER):
        server = self.forge.server_url.replace("://", f"://{user}:{self.forge.tokens[user]}@")
        return f"{server}/{user}/{self.name}.git"

    def bot_environment(self):
        return {**bot_environment(self.forge), "GITHUB_REPOSITORY": self.repository}

    def start(self, files=None):
        """Pushes a main branch that has no model yet."""
        self._commit({"README.md": "Models\n", **(files or {})})
        git(self.clone, "push", "--quiet", self.url(), "main")
        return self

    def push(self, branch, files=None, *, by=WRITER, new=False):
        """Commits on top of the branch, or of main if it is new. A file that is None goes."""
        url = self.url(by)
        git(self.clone, "fetch", "--quiet", url, "main" if new else f"refs/heads/{branch}")
        git(self.clone, "checkout", "--quiet", "--detach", "FETCH_HEAD")
        sha = self._commit(files or {"notes.txt": uuid.uuid4().hex})
        git(self.clone, "push", "--quiet", url, f"HEAD:refs/heads/{branch}")
        return sha

    def propose(self, branch="topic", *, files=None, by=WRITER, **fields):
        """Opens a pull request that adds the recorded model, and gives its number."""
        if by != WRITER:
            self.forge.fork(self.name)
        self.push(branch, {**recorded.source(), **(files or {})}, by=by, new=True)
        return self.open_pull(branch, by=by, **fields)

    def open_pull(self, branch, *, by=WRITER, **fields):
        head = branch if by == WRITER else f"{by}:{branch}"
        fields = {"title": "Add a model", "head": head, "base": "main", **fields}
        # Gitea takes a moment to notice that a repository is no longer empty.
        wait_for(lambda: self.forge.has_branches(self.repository), "the first push to show")
        return self.api("POST", "/pulls", by, **fields)["number"]

    def comment(self, number, body, by=WRITER):
        return self.api("POST", f"/issues/{number}/comments", by, body=body)

    def set_state(self, number, state):
        self.api("PATCH", f"/pulls/{number}", state=state)

    def merge(self, number, method="squash", delete_branch=False):
        self.forge.merge(self.repository, number, method, delete_branch)

    def pull(self, number):
        return self.api("GET", f"/pulls/{number}")

    def follow_ups(self, number):
        pulls = self.api("GET", "/pulls?state=all")
        ours = [pull for pull in pulls if pull["title"] == f"Faster kernels for #{number}"]
        return sorted(ours, key=lambda pull: pull["number"])

    def bot_comments(self, number):
        comments = self._all(f"/issues/{number}/comments")
        return [c["body"] for c in comments if c["user"]["login"] not in (WRITER, READER)]

    def sticky(self, number):
        """The one sticky comment's text, or nothing."""
        found = [c for c in self.bot_comments(number) if c.startswith("<!-- kernelopt:sticky")]
        assert len(found) <= 1
        return "".join(found)

    def reactions(self, comment):
        listed = self.api("GET", f"/issues/comments/{comment['id']}/reactions")
        return [reaction["content"] for reaction in listed or ()]

    def tip(self, branch):
        listed = git(self.clone, "ls-remote", self.url(), f"refs/heads/{branch}")
        return listed.partition("\t")[0] or None

    def patch_on(self, branch):
        """The parent of a branch's last commit, and the files that this commit wrote."""
        git(self.clone, "fetch", "--quiet", self.url(), f"refs/heads/{branch}")
        git(self.clone, "checkout", "--quiet", "--detach", "FETCH_HEAD")
        paths = git(self.clone, "diff", "--name-only", "HEAD^", "HEAD").splitlines()
        files = {path: (self.clone / path).read_bytes() for path in paths}
        return git(self.clone, "rev-parse", "HEAD^"), files

    def pull_event(self, number, action="opened"):
        """One of GitHub's example payloads, about this pull request."""
        payload = openapi.payloads("pull_request", action)[0]
        pull = self.pull(number)
        payload["pull_request"] |= {key: pull[key] for key in ("number", "updated_at", "title")}
        payload["pull_request"]["head"] |= {key: pull["head"][key] for key in ("ref", "sha")}
        return self._about_this_repository(payload | {"number": number})

    def comment_event(self, number, comment):
        # No example is a comment on a pull request.
        payload = openapi.payloads("issue_comment", "created")[0]
        payload["issue"] |= {"number": number, "pull_request": {"url": ""}}
        payload["comment"] |= comment
        return self._about_this_repository(payload)

    def api(self, method, path, user=WRITER, **body):
        return self._request(method, path, user, body or None).json()

    def _about_this_repository(self, payload):
        payload["repository"]["full_name"] = self.repository
        return payload

    def _all(self, path, page=1):
        answer = self._request("GET", f"{path}?per_page=100&page={page}", WRITER, None)
        return answer.json() + (self._all(path, page + 1) if "next" in answer.links else [])

    def _request(self, method, path, user, body):
        url = f"{self.forge.api_url}/repos/{self.repository}{path}"
        headers = {"Authorization": f"token {self.forge.tokens[user]}"}
        answer = requests.request(method, url, json=body, headers=headers)
        assert answer.ok, answer.text
        return answer

    def _commit(self, files):
        for name, content in files.items():
            path = self.clone / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.unlink()
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        git(self.clone, "add", "--all")
        git(self.clone, "commit", "--quiet", "--message", "Work on the model")
        return git(self.clone, "rev-parse", "HEAD")
