"""The few endpoints of the Docker Engine API that the sandbox uses, on loopback.

It isolates nothing. It records what was asked for, and runs the command as a plain process.
"""

import contextlib
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import urlsplit

IMAGE = "models:1"


class FakeDocker(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"tcp://127.0.0.1:{self.server_port}"
        self.created = None
        self.process = None
        self.removed = False
        self.start_error = None

    def answer(self, method, path, body):
        match method, path.removeprefix("/v1.45").strip("/").split("/"):
            case "GET", ["version"]:
                return 200, {"ApiVersion": "1.45"}
            case "GET", ["_ping"]:
                return 200, "OK"
            case "POST", ["containers", "prune"]:
                return 200, {"ContainersDeleted": None}
            case "POST", ["containers", "create"] if body["Image"] != IMAGE:
                return 404, {"message": f"No such image: {body['Image']}"}
            case "POST", ["containers", "create"]:
                self.created = body
                return 201, {"Id": "c1"}
            case _, ["containers", "c1", *action] if not self.removed:
                return self._container(method, action)
        return 404, {"message": f"No such thing: {path}"}

    def _container(self, method, action):
        if method == "DELETE":
            self.removed = True
            self.stop()
            return 204, ""
        if action == ["start"]:
            if self.start_error:
                return 500, {"message": self.start_error}
            env = dict(entry.split("=", 1) for entry in self.created["Env"])
            self.process = subprocess.Popen(
                self.created["Entrypoint"] + self.created["Cmd"],
                env={"PATH": os.defpath, **env},
                cwd=self.created["WorkingDir"],
            )
            return 204, ""
        code = self.process and self.process.poll()
        status = "running" if code is None else "exited"
        return 200, {"Id": "c1", "State": {"Status": status, "ExitCode": code or 0}}

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urlsplit(self.path).path
        status, answer = self.server.answer(self.command, path, json.loads(body or "null"))
        content = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = respond

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def running():
    with FakeDocker() as daemon:
        threading.Thread(target=daemon.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield daemon
        finally:
            daemon.shutdown()
            daemon.stop()
