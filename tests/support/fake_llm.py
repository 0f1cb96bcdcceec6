"""An OpenAI-compatible endpoint on loopback, whose agents say what a test scripts."""

import contextlib
import inspect
import json
import threading
from collections import defaultdict

from werkzeug import Request, Response

from tests.support.servers import serving

KEY = "sk-test-0123456789abcdefghijklmnop"
TOKENS = 1000  # what it counts for each request

USUAL = {
    "profiler": {"findings": "It is far from the limit.", "counters": []},
    "analyst": {"reasoning": "", "bottleneck": "latency", "possible_speedup": 2, "stop": False},
    "planner": {"plans": [{"start_from": 0, "change": "Use wider loads."}]},
    "executor": "I cannot write that.",
    "summarizer": {"lessons": [], "what_changed_and_why": ""},
}


def plans(*changes, start_from=0):
    return {"plans": [{"start_from": start_from, "change": change} for change in changes]}


def draft(code, summary="Loads more at once."):
    return {"code": code, "summary": summary}


def completion(content, finish_reason="stop"):
    text = content if isinstance(content, str) else json.dumps(content)
    return message({"content": text}, finish_reason)


def message(fields, finish_reason="stop"):
    choice = {"index": 0, "finish_reason": finish_reason, "message": fields}
    usage = {"prompt_tokens": TOKENS - 100, "completion_tokens": 100, "total_tokens": TOKENS}
    return Response(json.dumps({"choices": [choice], "usage": usage}), mimetype="application/json")


def error(status, message):
    body = json.dumps({"error": {"message": message}})
    return Response(body, status, {"Retry-After-Ms": "1"}, mimetype="application/json")


def agent_of(body):
    return body["messages"][0]["content"].rpartition("# You are the ")[2].split()[0].lower()


def data_of(body):
    return body["messages"][-1]["content"]


class FakeLLM:
    """Each line of an agent's script is used once: a reply, a response, or a function to either."""

    def __init__(self):
        self.script = defaultdict(list)
        self.usual = dict(USUAL)
        self.bodies, self.keys = [], set()
        self.closing = threading.Event()

    def asked(self, agent):
        return [data_of(body) for body in self.bodies if agent_of(body) == agent]

    def hang(self, _):
        """It trickles, which no timeout on a single read would notice."""

        def spaces():
            while not self.closing.wait(0.05):
                yield " "

        return Response(spaces(), mimetype="application/json")

    def answer(self, body):
        self.bodies.append(body)
        agent = agent_of(body)
        line = self.script[agent].pop(0) if self.script[agent] else self.usual[agent]
        return line(body) if inspect.isroutine(line) else line

    def __call__(self, environ, start_response):
        request = Request(environ)
        assert request.path == "/v1/chat/completions"
        self.keys.add(request.headers["Authorization"].removeprefix("Bearer "))
        line = self.answer(request.get_json())
        return (line if isinstance(line, Response) else completion(line))(environ, start_response)


@contextlib.contextmanager
def start(monkeypatch):
    llm = FakeLLM()
    with serving(llm) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        try:
            yield llm
        finally:
            llm.closing.set()
