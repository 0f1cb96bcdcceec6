"""The one fake GitHub, for what Gitea lacks: check runs, Apps, limits and faults.

Each request and each answer is checked against GitHub's OpenAPI description. Git is real.
"""

import base64
import contextlib
import functools
import re
import secrets
import threading
from dataclasses import dataclass

import jwt
from flask import Flask, g, jsonify, redirect, request

from tests.support import git_http, openapi
from tests.support.fake_repository import FakeRepository, Refusal, now, user
from tests.support.project import BOT, READER, WRITER, git
from tests.support.servers import serving

APP_ID, APP_LOGIN = "4242", "kernelopt[bot]"
MAX_BODY = 65_536


@dataclass
class Fault:
    """Answers the bot's next requests that match with an error."""

    pattern: str  # searched for in "METHOD /path"
    refusal: Refusal
    times: int = 1
    after_it_worked: bool = False


class FakeGitHub:
    def __init__(self, root):
        self.root = root
        self.server_url = self.api_url = self.bot_api_url = None
        self.tokens = {login: secrets.token_hex(12) for login in (WRITER, READER, BOT)}
        self.repositories = {}
        self.injected = []
        self.faults = []  # whatever the spec does not allow
        self.requests = []  # the bot's, as "METHOD /path"
        self.not_modified = []  # those of them that got a 304, which GitHub does not count
        self.moved = {}  # where a renamed repository's old name leads
        self.checks_answers = True
        self.app_public_key = None
        self.app_tokens = []  # those that work
        self.app_token_life_s = 3600
        self.lock = threading.RLock()

    def create_repository(self, name):
        full_name = f"{WRITER}/{name}"
        self.repositories[full_name] = FakeRepository(self.root, full_name, self.server_url)

    def has_branches(self, repository):
        return any((self.repositories[repository].folder / "refs" / "heads").iterdir())

    def fork(self, name):
        origin = self.repositories[f"{WRITER}/{name}"]
        git(self.root, "clone", "--quiet", "--bare", origin.folder, origin.fork_folder)

    def merge(self, repository, number, method, delete_branch):
        repo = self.repositories[repository]
        repo.merge(number, method)
        if delete_branch:
            git(repo.folder, "branch", "-D", repo.pull(number)["head"]["ref"])
            repo.follow_branches()

    def rename(self, old, new):
        """The old name is redirected by the API, and keeps working for git."""
        repo = self.repositories[new] = self.repositories[old]
        (self.root / f"{new}.git").symlink_to(repo.folder)
        self.moved[old] = new

    def fail(self, pattern, status, message="Server Error", headers=None, **options):
        self.injected.append(Fault(pattern, Refusal(status, message, headers), **options))

    def caller(self):
        credentials = request.authorization
        token = credentials and (credentials.token or credentials.password)
        if token in self.app_tokens:
            return APP_LOGIN
        for login, known in self.tokens.items():
            if token == known:
                return login
        with contextlib.suppress(jwt.PyJWTError, TypeError):
            jwt.decode(token, self.app_public_key, ["RS256"], issuer=APP_ID)
            if request.path.endswith(("/installation", "/access_tokens")):
                return APP_LOGIN
        raise Refusal(401, "Bad credentials", {"WWW-Authenticate": "Basic"})

    def interfere(self, *, after_it_worked):
        line = f"{request.method} {request.path}"
        if g.caller in (WRITER, READER):
            return
        if not after_it_worked:
            self.requests.append(line)
        for fault in self.injected:
            is_due = fault.times and fault.after_it_worked == after_it_worked
            if is_due and re.search(fault.pattern, line):
                fault.times -= 1
                raise fault.refusal


@contextlib.contextmanager
def start(root):
    openapi.operation("GET", "/")  # skips now if the spec is missing
    root.mkdir(parents=True, exist_ok=True)
    fake = FakeGitHub(root)
    with serving(_app(fake)) as url:
        fake.server_url = fake.api_url = fake.bot_api_url = url
        yield fake


def _app(fake):
    app = Flask(__name__)

    @app.errorhandler(Refusal)
    def refuse(refusal):
        return {"message": refusal.message}, refusal.status, refusal.headers

    @app.route("/<owner>/<name>.git/<path:_>", methods=["GET", "POST"])
    def git_over_http(owner, name, _):
        g.caller = fake.caller()
        fake.interfere(after_it_worked=False)
        answer = git_http.answer(fake.root, request)
        if request.path.endswith("receive-pack"):
            with fake.lock:
                fake.repositories[f"{WRITER}/{name}"].follow_branches()
        fake.interfere(after_it_worked=True)
        return answer

    @app.before_request
    def check_the_request():
        if request.endpoint != "git_over_http":
            fake.faults += openapi.request_faults(request)

    for (method, rule, status), handler in _ROUTES.items():
        view = functools.partial(_serve, fake, handler, status)
        app.add_url_rule(rule, handler.__name__, view, methods=[method])
    return app


def _serve(fake, handler, status, owner=None, name=None, **arguments):
    g.caller, g.headers, g.body = fake.caller(), {}, request.get_json(silent=True) or {}
    if len(g.body.get("body") or g.body.get("output", {}).get("summary", "")) >= MAX_BODY:
        raise Refusal(422, "Body is too long")
    if new := fake.moved.get(f"{owner}/{name}"):
        url = request.url.replace(f"{owner}/{name}", new, 1)
        return redirect(url, 301 if request.method == "GET" else 307)
    if g.caller not in (WRITER, READER) and "X-GitHub-Api-Version" not in request.headers:
        fake.faults.append(f"{request.method} {request.path} names no version of the API")
    if name and f"{owner}/{name}" not in fake.repositories:
        raise Refusal(404, "Not Found")
    operation = openapi.operation(request.method, request.path)
    with fake.lock:
        fake.interfere(after_it_worked=False)
        subject = fake.repositories[f"{owner}/{name}"] if name else fake
        answer = operation.complete(status, handler(subject, **arguments))
        fake.interfere(after_it_worked=True)
    if fake.checks_answers and g.caller not in (WRITER, READER):
        fake.faults += operation.response_faults(status, answer)
    response = jsonify(answer)
    response.add_etag()
    if request.method == "GET" and request.if_none_match.contains(response.get_etag()[0]):
        fake.not_modified.append(f"GET {request.path}")
        return "", 304
    return response, status, g.headers


_ROUTES = {}


def _route(method, rule, status=200):
    prefix = "" if rule.startswith("/app/") else "/repos/<owner>/<name>"
    return functools.partial(_ROUTES.setdefault, (method, prefix + rule, status))


def _page(items):
    size, page = min(request.args.get("per_page", 30, int), 100), request.args.get("page", 1, int)
    if len(items) > page * size:
        g.headers["Link"] = f'<{request.base_url}?per_page={size}&page={page + 1}>; rel="next"'
    return items[(page - 1) * size : page * size]


@_route("GET", "/installation")
def get_installation(_):
    return {"id": 7}


@_route("POST", "/app/installations/7/access_tokens", 201)
def create_token(fake):
    fake.app_tokens.append(f"ghs_{secrets.token_hex(12)}")
    return {"token": fake.app_tokens[-1], "expires_at": now(fake.app_token_life_s)}


@_route("GET", "/collaborators/<login>/permission")
def get_permission(_, login):
    return {"permission": {WRITER: "admin", BOT: "write"}.get(login, "read")}


@_route("GET", "/pulls")
def list_pulls(repo):
    state, head = request.args.get("state", "open"), request.args.get("head")
    pulls = [pull for pull in reversed(repo.pulls.values()) if state in ("all", pull["state"])]
    return _page([pull for pull in pulls if head in (None, f"{WRITER}:{pull['head']['ref']}")])


@_route("POST", "/pulls", 201)
def create_pull(repo):
    return repo.create_pull(g.caller, **g.body)


@_route("GET", "/pulls/<int:number>")
def get_pull(repo, number):
    return repo.pull(number)


@_route("PATCH", "/pulls/<int:number>")
def edit_pull(repo, number):
    return repo.edit_pull(number, **g.body)


@_route("GET", "/issues/<int:number>/comments")
def list_comments(repo, number):
    since = request.args.get("since", "")
    return _page(
        [c for on, c in repo.comments.values() if on == number and c["created_at"] >= since]
    )


@_route("GET", "/issues/comments")
def list_all_comments(repo):
    since = request.args.get("since", "")
    return _page([c for _, c in repo.comments.values() if c["updated_at"] >= since])


@_route("POST", "/issues/<int:number>/comments", 201)
def create_comment(repo, number):
    return repo.create_comment(number, g.caller, **g.body)


@_route("PATCH", "/issues/comments/<int:comment_id>")
def edit_comment(repo, comment_id):
    repo.comment(comment_id).update(g.body, updated_at=now())
    return repo.comment(comment_id)


@_route("DELETE", "/issues/comments/<int:comment_id>", 204)
def delete_comment(repo, comment_id):
    repo.comments.pop(repo.comment(comment_id)["id"])


@_route("POST", "/issues/comments/<int:comment_id>/reactions", 201)
def create_reaction(repo, comment_id):
    repo.reactions.add((repo.comment(comment_id)["id"], g.body["content"]))
    return {"content": g.body["content"], "user": user(g.caller)}


@_route("GET", "/issues/comments/<int:comment_id>/reactions")
def list_reactions(repo, comment_id):
    return [{"content": content} for to, content in sorted(repo.reactions) if to == comment_id]


@_route("GET", "/commits/<sha>/check-runs")
def list_checks(repo, sha):
    wanted = (sha, request.args["check_name"])
    checks = [c for c in repo.checks.values() if (c["head_sha"], c["name"]) == wanted]
    return {"total_count": len(checks), "check_runs": _page(checks)}


@_route("POST", "/check-runs", 201)
def create_check(repo):
    return repo.create_check(**g.body)


@_route("PATCH", "/check-runs/<int:check_id>")
def edit_check(repo, check_id):
    earlier = repo.checks[check_id].get("output", {}).get("annotations", [])
    repo.checks[check_id].update(g.body)
    output = repo.checks[check_id]["output"]
    output["annotations"] = earlier + output.get("annotations", [])  # GitHub only ever adds
    output["annotations_count"] = len(output["annotations"])
    return repo.checks[check_id]


@_route("POST", "/git/blobs", 201)
def create_blob(repo):
    return {"sha": repo.store("blob", base64.b64decode(g.body["content"]))}


@_route("POST", "/git/trees", 201)
def create_tree(repo):
    return {"sha": repo.create_tree(**g.body)}


@_route("POST", "/git/commits", 201)
def create_commit(repo):
    return repo.create_commit(g.caller, **g.body)
