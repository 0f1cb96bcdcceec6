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


class Container:
    def __init__(self, asked):
        self.asked = asked
        self.process = None
        self.removed = False

    def start(self):
        self.process = subprocess.Popen(
            self.asked["Entrypoint"] + self.asked["Cmd"],
            env={"PATH": os.defpath, **dict(entry.split("=", 1) for entry in self.asked["Env"])},
            cwd=self.asked["WorkingDir"],
            start_new_session=True,  # a worker ends by killing its own process group
        )

    def state(self):
        code = self.process and self.process.poll()
        return {"Status": "running" if code is None else "exited", "ExitCode": code or 0}

    def remove(self):
        self.removed = True
        if self.process:
            self.process.kill()
            self.process.wait()


class FakeDocker(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"tcp://127.0.0.1:{self.server_port}"
        self.containers = []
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
                self.containers.append(Container(body))
                return 201, {"Id": str(len(self.containers) - 1)}
            case _, ["containers", number, *_] if self.containers[int(number)].removed:
                return 404, {"message": f"No such container: {number}"}
            case "GET", ["containers", number, "json"]:
                return 200, {"Id": number, "State": self.containers[int(number)].state()}
            case "POST", ["containers", _, "start"] if self.start_error:
                return 500, {"message": self.start_error}
            case "POST", ["containers", number, "start"]:
                self.containers[int(number)].start()
                return 204, ""
            case "DELETE", ["containers", number]:
                self.containers[int(number)].remove()
                return 204, ""
        return 404, {"message": "page not found"}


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
            for container in daemon.containers:
                container.remove()
