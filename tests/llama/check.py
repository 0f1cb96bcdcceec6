"""`make llama-server`: the agents against a real endpoint, whose model cannot write Triton."""

import json
import os
import time

import pytest
import requests

from kernelopt.engine.agents.llm import chat, replies
from kernelopt.engine.agents.llm.client import Endpoint
from kernelopt.engine.agents.roles import analyst, planner, profiler, summarizer
from kernelopt.engine.agents.subject import Draft
from kernelopt.engine.core.clock import Clock
from tests.support.cli import kernelopt
from tests.support.fake_llm import KEY
from tests.support.local_repo import CONFIG, KERNELBENCH
from tests.support.servers import TOOLS, free_port, running, wait_for

BUDGET_S = 420
CONTEXT = 4096
REPLIES = {
    "profiler": profiler.Reading,
    "analyst": analyst.Diagnosis,
    "planner": planner.Plans,
    "executor": Draft,
    "summarizer": summarizer.Review,
}


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    port, threads = free_port(), os.environ.get("LLAMA_THREADS", "1")
    command = [TOOLS / "llama/bin/llama-server", "--model", TOOLS / "smollm2.gguf"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--api-key", KEY, "--seed", "1"]
    command += ["--ctx-size", str(CONTEXT), "--parallel", "1", "--threads", threads]
    log = tmp_path_factory.mktemp("llama") / "server.log"
    with running(command, log), pytest.MonkeyPatch.context() as patch:
        wait_for(lambda: requests.get(f"http://127.0.0.1:{port}/health").ok, "llama-server")
        patch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{port}/v1")
        patch.setenv("OPENAI_API_KEY", KEY)
        yield


def send(agent, text):
    messages = [{"role": "user", "content": text}]
    request = chat.Request(agent, "smollm2", messages, replies.schema(REPLIES[agent]), 12)
    return Endpoint(Clock(300, print), 120).send([request])[0]


@pytest.mark.parametrize("agent", REPLIES)
def test_each_schema_is_enforced_and_so_is_the_limit_on_tokens(agent):
    reply = send(agent, "Write a long story.")
    assert not reply.error and "{" in reply.text and 0 < reply.tokens < 80


def test_an_overflow_is_recognised():
    assert send("analyst", "word " * 2 * CONTEXT).overflowed


def test_a_whole_run_ends_in_time_and_ships_nothing_unverified(tmp_path):
    (tmp_path / ".github").mkdir()
    (tmp_path / CONFIG).write_text("llm: {model: smollm2, rounds: 1, plans: 1, reply-tokens: 300}")
    (tmp_path / "net.py").write_text(KERNELBENCH)
    run, started = tmp_path / "run", time.monotonic()
    code, result = kernelopt("optimize", tmp_path / "net.py", "--out", run, "--budget", BUDGET_S)
    [target] = result["targets"]
    print(json.dumps({key: target[key] for key in ("outcome", "agents", "rejected")}, indent=1))
    print(*sorted(file.name for file in run.glob("exchange/*.reply.json")), sep="\n")
    assert code == 0 and time.monotonic() - started < BUDGET_S
    answers = [chat.read(file.read_text()) for file in run.glob("exchange/*.reply.json")]
    assert len(answers) == target["agents"]["requests"] >= 2
    assert all(answer.tokens and not answer.error for answer in answers)
    assert not (run / "patch").exists() or {g["status"] for g in target["gates"]} == {"passed"}
