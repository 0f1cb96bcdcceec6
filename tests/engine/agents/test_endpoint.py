"""An endpoint that fails, or talks nonsense, costs only the agents' share."""

import json
import time

import pytest
from werkzeug import Response

from kernelopt.engine.core import clock
from kernelopt.engine.core.redaction import MASK
from tests.engine.agents.toy import Toy, search
from tests.support.fake_llm import KEY, agent_of, completion, data_of, draft, error, message, plans
from tests.support.servers import free_port

GOOD = draft("takes 5")
OVERFLOW = "request (9000 tokens) exceeds the available context size (8192 tokens)"
CUT_OFF = (
    "Could not finish the message because max_tokens or model output limit was reached. "
    "Please try again with higher max_tokens."
)
REFUSAL = {"content": None, "refusal": "I cannot help with that."}


@pytest.mark.parametrize(
    "faults",
    [
        [error(429, "slow down"), error(500, "oops"), error(503, "loading")],
        [completion(json.dumps(GOOD)[:20], "length")],
        [error(400, CUT_OFF)],
        [completion(f"<think>Perhaps {json.dumps(draft('takes 7'))}, or", "length")],
        [message(REFUSAL)],
        [error(400, OVERFLOW)],
        ["Certainly! Here is a poem."],
        [{"code": 5}],
        ['{"code": "takes 1 \\ud800", "summary": ""}'],
        ['{"code": ' + "[" * 50_000],
    ],
    ids=[
        *("429 and 500", "cut off", "cut off as a 400", "cut off in thought", "refusal"),
        *("overflow", "prose", "wrong type", "half a character", "deep"),
    ],
)
def test_a_passing_fault_costs_a_request(llm, tmp_path, faults):
    llm.script["executor"] = [*faults, GOOD]
    found, _ = search(tmp_path, toy := Toy(), rounds=1)
    assert len(llm.asked("executor")) == len(faults) + 1
    assert found["toy"].code == "takes 5" and toy.screened == ["takes 5"]


@pytest.mark.parametrize(
    "fault, requests, ending",
    [
        (lambda _: error(429, "no quota"), 4, "HTTP 429: no quota"),
        (lambda _: error(500, "oops"), 4, "HTTP 500: oops"),
        (lambda _: error(404, "no such model"), 1, "HTTP 404: no such model"),
        (lambda _: error(400, OVERFLOW), 2, "exceeds the available context"),
        (lambda _: completion('{"plans": [', "length"), 2, "cut off"),
        (lambda _: error(400, CUT_OFF), 2, "cut off"),
        (lambda _: error(401, "Incorrect key"), 1, "HTTP 401: check OPENAI_API_KEY"),
        (lambda _: error(403, "Country not supported"), 1, "HTTP 403: Country not supported"),
        (lambda _: error(403, f"Key sk-***{KEY[-4:]} is blocked"), 1, f"Key {MASK} is blocked"),
        (lambda _: message(REFUSAL), 2, "refused: I cannot help with that."),
        (lambda _: message({"content": [{"type": "refusal", "refusal": "No."}]}), 2, "refused: No"),
        (lambda _: message({"content": None}, "content_filter"), 2, "content filter"),
        (lambda _: completion("Hello."), 2, "no JSON object"),
        (lambda _: Response("<html>Sign in</html>"), 1, "not a chat completion"),
    ],
)
def test_a_lasting_fault_ends_the_search_and_keeps_what_it_found(
    llm, tmp_path, fault, requests, ending
):
    llm.script["executor"], llm.script["planner"] = [GOOD], [plans("a")]
    llm.usual["planner"] = fault
    found, account = search(tmp_path, Toy())
    assert found["toy"].code == "takes 5" and ending in account.ending
    assert len(llm.asked("planner")) == 1 + requests


def test_after_an_overflow_the_request_is_shorter(llm, tmp_path):
    llm.script["analyst"] = [error(400, "This model's maximum context length is 4096 tokens")]
    search(tmp_path, Toy())
    first, second = (body for body in llm.bodies if agent_of(body) == "analyst")
    assert "takes 10" in data_of(first) and "takes 10" not in data_of(second)
    assert second["max_completion_tokens"] < first["max_completion_tokens"]


def test_json_is_found_among_thoughts_and_fences(llm, tmp_path):
    reply = json.dumps(draft("```python\ntakes 5\n```"))
    llm.script["executor"] = [f"<think>{{hm}}</think>Sure:\n```json\n{reply}\n```"]
    assert search(tmp_path, Toy(), rounds=1)[0]["toy"].code == "takes 5\n"


@pytest.mark.parametrize(
    "content",
    [
        f"First {json.dumps(draft('takes 7'))}, but no.\n</think>\n{json.dumps(GOOD)}",
        f"A set {{1, 2}}.</think>{json.dumps(GOOD)}",
        json.dumps(draft("takes 5", "It has no </think> in {it}.")),
        [
            {"type": "thinking", "thinking": [{"type": "text", "text": "{hm}"}]},
            {"type": "reasoning", "text": "{hm}"},
            {"type": "text", "text": json.dumps(GOOD)[:9]},
            {"type": "text", "text": json.dumps(GOOD)[9:]},
        ],
    ],
    ids=["a draft before a lone tag", "braces before a lone tag", "a quoted tag", "parts"],
)
def test_thoughts_are_not_taken_for_the_answer(llm, tmp_path, content):
    llm.script["executor"] = [message({"content": content})]
    assert search(tmp_path, Toy(), rounds=1)[0]["toy"].code == "takes 5"
    assert len(llm.asked("executor")) == 1


def refusing(llm, refusal):
    """Makes the server answer 400 wherever `refusal` gives a text for the request."""
    answer, refused = llm.answer, []

    def strictly(body):
        if text := refusal(body):
            refused.append(body)
            return error(400, text)
        return answer(body)

    llm.answer = strictly
    return refused


def test_a_server_that_ignores_the_newer_limit_gets_the_older_one(llm, tmp_path):
    search(tmp_path, Toy(), rounds=1, reply_tokens=500)
    assert {body["max_tokens"] for body in llm.bodies} == {500}
    assert not any("reasoning_effort" in body for body in llm.bodies)


@pytest.mark.parametrize(
    "text",
    [
        "Setting 'max_tokens' and 'max_completion_tokens' at the same time is not supported.",
        "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
    ],
)
def test_a_server_that_refuses_the_older_limit_is_sent_it_once(llm, tmp_path, text):
    refused = refusing(llm, lambda body: "max_tokens" in body and text)
    llm.script["executor"] = [GOOD]
    assert search(tmp_path, Toy(), rounds=1, reply_tokens=500)[0] and len(refused) == 1
    assert {body["max_completion_tokens"] for body in llm.bodies} == {500}


def test_a_reply_cut_off_by_an_error_counts_its_tokens_and_keeps_the_limit(llm, tmp_path):
    llm.usual["profiler"] = lambda _: error(400, CUT_OFF)
    _, account = search(tmp_path, Toy(), rounds=1)
    limits = [body["max_tokens"] for body in llm.bodies if agent_of(body) == "profiler"]
    assert len(limits) == 2 and account.tokens > sum(limits)


def test_reasoning_effort_goes_to_the_models_that_take_it(llm, tmp_path):
    text = "Unsupported parameter: 'reasoning_effort' is not supported with this model."
    refusing(llm, lambda body: body["model"] != "thinker" and "reasoning_effort" in body and text)
    search(tmp_path, Toy(), rounds=1, reasoning_effort="low", models={"executor": "thinker"})
    efforts = {(body["model"], body.get("reasoning_effort")) for body in llm.bodies}
    assert efforts == {("toy-model", None), ("thinker", "low")}


def test_a_reasoning_effort_that_the_model_lacks_is_reported(llm, tmp_path):
    text = "Unsupported value: 'reasoning_effort' does not support 'max' with this model."
    refusing(llm, lambda body: "reasoning_effort" in body and text)
    assert text in search(tmp_path, Toy(), reasoning_effort="max")[1].ending


def test_a_server_may_refuse_the_newer_parameters(llm, tmp_path):
    llm.script["profiler"] = [
        error(400, "Unknown field max_completion_tokens"),
        error(400, "Unknown field max_completion_tokens"),
        error(400, "json_schema is not supported"),
    ]
    llm.script["executor"] = [GOOD]
    assert search(tmp_path, Toy(), rounds=1)[0]
    assert set(llm.bodies[-1]) == {"model", "messages", "max_tokens"}


@pytest.mark.parametrize("limit", [{"timeout_s": 0.5}, {"budget_s": 1}])
def test_a_hang_ends_in_time(llm, tmp_path, limit):
    llm.usual["profiler"], started = llm.hang, time.monotonic()
    _, account = search(tmp_path, Toy(), **limit)
    assert account.stop_causes in (("endpoint",), ("budget",))
    assert time.monotonic() - started < 10


def test_one_hang_does_not_lose_the_other_drafts(llm, tmp_path):
    llm.script["planner"], llm.script["executor"] = [plans("a", "b")], [llm.hang, GOOD]
    assert search(tmp_path, Toy(), rounds=1, timeout_s=2)[0]


def test_a_run_can_be_cancelled_during_a_hang(llm, tmp_path, monkeypatch):
    def cancel(text):
        if "still" in text:
            raise InterruptedError

    monkeypatch.setattr(clock, "HEARTBEAT_S", 0.3)
    llm.usual["profiler"] = llm.hang
    with pytest.raises(InterruptedError):
        search(tmp_path, Toy(), progress=cancel)


@pytest.mark.parametrize(
    "url, ending",
    [
        (f"http://127.0.0.1:{free_port()}/v1", "could not be reached"),
        ("http://127.0.0.1:port/v1", "OPENAI_BASE_URL"),
        ("", "neither OPENAI_API_KEY nor OPENAI_BASE_URL"),
    ],
    ids=["nothing listens", "no URL", "not set"],
)
def test_no_endpoint_is_said_so(tmp_path, monkeypatch, url, ending):
    monkeypatch.setattr("kernelopt.engine.agents.llm.client.RETRIES", 0)
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    found, account = search(tmp_path, Toy())
    assert not found and ending in account.ending


@pytest.mark.parametrize("status", [401, 403, 400])
def test_the_key_is_kept_nowhere_even_if_it_is_echoed(llm, tmp_path, status):
    llm.script["executor"] = [draft(f"takes 5 # {KEY}", KEY)]
    llm.script["summarizer"] = [error(status, f"bad key {KEY}")]
    outcome = search(tmp_path, Toy(code=f"takes 10 # {KEY}"))
    assert llm.keys == {KEY} and f"HTTP {status}" in outcome[1].ending
    files = [file.read_text() for file in tmp_path.rglob("*") if file.is_file()]
    assert KEY not in repr([outcome, llm.bodies, files])


def test_a_resumed_run_asks_and_measures_nothing_twice(llm, tmp_path):
    llm.script["executor"] = [message(REFUSAL), draft("takes 5"), draft("takes 4")]
    first, requests = search(tmp_path, Toy(), rounds=2), len(llm.bodies)
    assert search(tmp_path, toy := Toy(), rounds=2) == first
    assert len(llm.bodies) == requests and not toy.screened
