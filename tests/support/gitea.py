"""A real Gitea. To try kernelopt against one by hand:

python -m tests.support.gitea                      # an empty repository
python -m tests.support.gitea CLONE BASE HEAD      # these two branches, and a pull request
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import requests
from flask import Flask, request

from tests.support import openapi
from tests.support.project import BOT, READER, WRITER, Project, git
from tests.support.servers import (
    free_port,
    installed,
    running,
    server_folder,
    serving,
    unprivileged,
    wait_for,
)

_PASSWORD = "only-for-tests"
_SETTINGS = """\
WORK_PATH = {folder}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 20000
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2_v1
[webhook]
ALLOWED_HOST_LIST = loopback
DELIVER_TIMEOUT = 10
[queue]
TYPE = channel
[indexer]
ISSUE_INDEXER_TYPE = db
[actions]
ENABLED = false
[cron]
ENABLED = false
[cron.update_checker]
ENABLED = false
[log]
LEVEL = Warn
"""


class Gitea:
    def __init__(self, server_url):
        self.server_url = server_url
        self.api_url = f"{server_url}/api/v1"  # for the people in a test
        self.bot_api_url = self.api_url
        self.tokens = {}
        self.faults = []  # the bot's requests that GitHub's spec does not allow

    def create_repository(self, name):
        self.call(WRITER, "POST", "/user/repos", name=name, default_branch="main")
        # Gitea tells only a repository's admins what others may do.
        collaborator = f"/repos/{WRITER}/{name}/collaborators/{BOT}"
        self.call(WRITER, "PUT", collaborator, permission="admin")

    def has_branches(self, repository):
        return not requests.get(f"{self.api_url}/repos/{repository}").json()["empty"]

    def fork(self, name):
        self.call(READER, "POST", f"/repos/{WRITER}/{name}/forks")

    def add_webhook(self, repository, url, secret):
        config = {"url": url, "content_type": "json", "secret": secret}
        events = ["pull_request", "issue_comment"]
        hook = {"type": "gitea", "active": True, "events": events, "config": config}
        self.call(WRITER, "POST", f"/repos/{repository}/hooks", **hook)

    def merge(self, repository, number, method, delete_branch):
        def merged():
            path = f"/repos/{repository}/pulls/{number}/merge"
            self.call(WRITER, "POST", path, Do=method, delete_branch_after_merge=delete_branch)
            return True

        # It refuses until it has looked for conflicts.
        wait_for(merged, f"pull request {number} to be mergeable")

    def call(self, user, method, path, **body):
        headers = {"Authorization": f"token {self.tokens[user]}"}
        requests.request(method, self.api_url + path, json=body, headers=headers).raise_for_status()


@contextlib.contextmanager
def start():
    with server_folder("gitea") as folder:
        # A copy, since the checkout may be closed to the user that it runs as.
        program = shutil.copy(installed("gitea/bin/gitea"), folder)
        port = free_port()
        settings = folder / "app.ini"
        settings.write_text(_SETTINGS.format(folder=folder, port=port))
        settings.chmod(0o666)  # it adds secrets of its own
        options = {"env": {"HOME": str(folder), "PATH": os.environ["PATH"]}, "cwd": folder}
        options |= unprivileged()
        command = [program, "--config", settings]
        gitea = Gitea(f"http://127.0.0.1:{port}")
        with running([*command, "web"], folder / "log", **options):
            wait_for(lambda: requests.get(f"{gitea.api_url}/version").ok, "Gitea to start")
            for user in (WRITER, READER, BOT):
                words = f"admin user create --username {user} --email {user}@example.invalid"
                words += f" --password {_PASSWORD} --must-change-password=false --access-token"
                said = subprocess.check_output([*command, *words.split()], text=True, **options)
                gitea.tokens[user] = said.partition("created... ")[2].split()[0]
            yield gitea


@contextlib.contextmanager
def checked_against_the_spec(gitea):
    """Puts a proxy before the bot's API, which notes each request that GitHub would refuse."""
    app = Flask(__name__)

    @app.route("/<path:_>", methods=["GET", "POST", "PATCH", "PUT", "DELETE"])
    def forward(_):
        gitea.faults += openapi.request_faults(request)
        headers = {name: request.headers.get(name) for name in ("Authorization", "Content-Type")}
        url = gitea.api_url + request.full_path
        answer = requests.request(request.method, url, data=request.data, headers=headers)
        kept = {n: answer.headers[n] for n in ("Content-Type", "Link") if n in answer.headers}
        return answer.content, answer.status_code, kept

    openapi.operation("GET", "/")  # skips now if the spec is missing
    with serving(app) as gitea.bot_api_url:
        yield gitea


def main(clone=None, base=None, head=None):
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with start() as gitea, tempfile.TemporaryDirectory() as folder:
        project = Project(gitea, Path(folder))
        if clone:
            git(clone, "push", project.url(), f"{base}:refs/heads/main", f"{head}:refs/heads/topic")
            project.open_pull("topic")
        for name, value in project.bot_environment().items():
            print(f"export {name}={value}")
        print(f"# Log in as {WRITER} with the password {_PASSWORD}. Ctrl-C stops it.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
