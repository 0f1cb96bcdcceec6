"""`kernelopt serve` and `kernelopt worker` as real processes, with the stand-in engine."""

import contextlib
import hmac
import json
import os
import sys
import uuid

import requests

from tests.support.servers import ROOT, free_port, running, wait_for

SECRET = "a secret for tests"


def signature(body, secret=SECRET):
    return "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest()


def deliver(url, event, payload, delivery):
    body = json.dumps(payload).encode()
    headers = {
        "X-GitHub-Event": event,
        "X-GitHub-Delivery": delivery,
        "X-Hub-Signature-256": signature(body),
    }
    return requests.post(f"{url}/webhook", data=body, headers=headers, timeout=30)


class Process:
    def __init__(self, folder, environment, *arguments):
        folder.mkdir(parents=True, exist_ok=True)
        self.environment = environment
        self._command = [sys.executable, "-m", "tests.support.standin", *arguments]
        self._command += ["--state-dir", folder]
        self._log = folder / f"{arguments[0]}-{uuid.uuid4().hex[:6]}.log"
        self._stack = contextlib.ExitStack()
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, failure, *_):
        self.kill()
        if failure:
            print(self._log.read_text()[-6000:])

    def start(self):
        ours = ("GITHUB_", "KERNELOPT_", "OPENAI_")
        inherited = {name: v for name, v in os.environ.items() if not name.startswith(ours)}
        process = running(self._command, self._log, cwd=ROOT, env=inherited | self.environment)
        self._process = self._stack.enter_context(process)

    def kill(self):
        """kill -9, and with it the git commands that it was running."""
        self._stack.close()

    def terminate(self):
        self._process.terminate()
        return self._process.wait(timeout=30)

    def logged(self, *messages, **fields):
        """Its log's whole lines, each of which must be JSON, or those with these values."""
        records = map(json.loads, self._log.read_text().split("\n")[:-1])
        return [
            record
            for record in records
            if record["event"] in (messages or [record["event"]])
            and fields.items() <= record.items()
        ]


class Server(Process):
    def __init__(self, folder, environment, *flags):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        environment = {"KERNELOPT_WEBHOOK_SECRET": SECRET, **environment}
        super().__init__(folder, environment, "serve", "--port", str(port), *flags)

    def health(self):
        return requests.get(f"{self.url}/healthz", timeout=30)

    def ready(self):
        wait_for(lambda: self.health().ok, "the service to start")
        return self

    def deliver(self, event, payload, delivery=None):
        return deliver(self.url, event, payload, delivery or str(uuid.uuid4()))
