"""Requests as files: pausing, `kernelopt answer` and `--resume`."""

import json
import shutil
from dataclasses import replace

import pytest

from kernelopt.cli import main
from kernelopt.engine import optimize as engine
from kernelopt.engine.agents.llm.exchange import Paused
from kernelopt.engine.agents.stage import AgentStage
from kernelopt.engine.core.errors import BadInput
from kernelopt.engine.core.types import Job, Settings, Target
from kernelopt.engine.processes import ncu
from kernelopt.engine.store.journal import Journal
from kernelopt.engine.store.rundir import RunDirectory
from tests.engine.agents.toy import CARD, Toy, search, settings
from tests.support.fake_llm import USUAL, FakeLLM, draft, error, plans


def pause(folder, *subjects, **fields):
    with pytest.raises(Paused) as paused:
        search(folder, *subjects, exchange=True, **fields)
    return paused.value.waiting


def reply_file(request):
    return request.with_name(request.name.replace(".request.", ".reply."))


@pytest.fixture
def paused_run(tmp_path):
    """Of two targets, the second with two subjects."""
    directory = RunDirectory(tmp_path / "run")
    job = Job(str(tmp_path), (Target("a", "a.py"), Target("b", "b.py")), settings(exchange=True))
    engine.run(replace(job, settings=Settings(budget_s=0)), directory, len)  # begins the journal
    directory.write_job(job)
    pause(directory.path, Toy("a"), target="a")
    pause(directory.path, Toy("b1"), Toy("b2"), target="b")
    return directory.path


def run(capsys, *words):
    code = main([*map(str, words), "--json"])
    return code, json.loads(capsys.readouterr().out)


def test_a_round_needs_the_gpu_once_and_repairs_join_the_next(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(ncu, "find_tool", lambda _: "ncu")
    RunDirectory(tmp_path).write_job(Job("", (), settings(exchange=True, rounds=2)))
    llm, toy = FakeLLM(), Toy()
    llm.script["profiler"] = [{"findings": "", "counters": ["memory"]}]
    llm.script["planner"] = [plans("a"), plans("b")]
    llm.script["executor"] = [draft("broken"), draft("takes 5", "Mended."), draft("takes 7")]
    for _ in range(2):
        pause(tmp_path, toy, rounds=2)
        while waiting := run(capsys, "answer", tmp_path)[1]["waiting"]:
            for request in map(tmp_path.joinpath, waiting):
                reply = llm.answer(json.loads(request.read_text()))
                reply_file(request).write_text(json.dumps(reply))
    found, account = search(tmp_path, toy, exchange=True, rounds=2)
    assert (found["toy"].code, found["toy"].summary) == ("takes 5", "Mended")
    assert toy.screened == ["broken", "takes 5", "takes 7"] and toy.counted == [None]
    assert "12 Gbyte" in llm.asked("profiler")[1] and account.is_estimated


def test_tokens_too_few_for_another_plan_still_pay_for_a_repair(tmp_path):
    llm, toy = FakeLLM(), Toy()
    llm.script["executor"] = [draft("broken"), draft("takes 5")]
    while True:
        try:
            found, _ = search(tmp_path, toy, exchange=True, tokens=13_000)
            break
        except Paused as paused:
            for request in paused.waiting:
                reply = llm.answer(json.loads(request.read_text()))
                reply_file(request).write_text(json.dumps(reply))
    assert found["toy"].code == "takes 5" and len(llm.asked("planner")) == 1


def test_resuming_a_moved_run_batches_all_targets_and_starts_no_worker(paused_run, capsys):
    moved = shutil.move(paused_run, paused_run.with_name("moved"))
    for request in (moved / "exchange").iterdir():
        reply_file(request).write_text(json.dumps(USUAL["profiler"]), encoding="utf-8-sig")
    code, result = run(capsys, "optimize", "--resume", moved, "--python", "false")
    assert (code, [target["outcome"] for target in result["targets"]]) == (0, ["paused"] * 2)
    assert len([*moved.glob("exchange/analyst-*.request.json")]) == 3
    assert (moved / "report.md").read_text().startswith("**Paused")


def test_answer_asks_an_endpoint_up_to_the_next_measurement(paused_run, llm, capsys):
    llm.usual["executor"] = draft("takes 5")
    assert run(capsys, "answer", paused_run) == (0, {"schema": 1, "waiting": []})
    assert len(llm.asked("executor")) == 3
    assert (
        search(paused_run, Toy("a"), target="a", exchange=True, rounds=1)[0]["a"].code == "takes 5"
    )


def test_requests_stay_open_when_the_endpoint_fails(paused_run, llm, capsys):
    llm.usual["analyst"] = lambda _: error(401, "who?")
    code, output = run(capsys, "answer", paused_run)
    assert (code, len(output["waiting"])) == (3, 3)


def test_an_error_as_the_reply_ends_the_search(tmp_path):
    [request] = pause(tmp_path, Toy())
    reply_file(request).touch()
    assert pause(tmp_path, Toy()) == (request,)
    reply_file(request).write_text('{"error": "not today"}')
    assert "not today" in search(tmp_path, Toy(), exchange=True)[1].ending


def test_the_agents_do_not_go_on_with_another_gpu(tmp_path):
    pause(tmp_path, Toy())
    stage = AgentStage(settings(exchange=True), Journal(tmp_path / "journal.jsonl"), "net")
    stage.check_machine(CARD)
    with pytest.raises(BadInput, match="began on Toy GPU"):
        stage.check_machine(replace(CARD, gpu=None))


@pytest.mark.parametrize(
    "words, cause",
    [
        (["optimize", __file__, "--exchange"], "--exchange needs a model"),
        (["optimize", __file__, "--root", "."], "--root is for --resume"),
        (["answer", "."], "has no job.json"),
    ],
)
def test_bad_input_is_one_message(words, cause, capsys):
    assert main(words) == 2 and cause in capsys.readouterr().err


def test_a_graphs_stage_is_answered_first_and_its_tokens_count_toward_the_next(tmp_path, capsys):
    RunDirectory(tmp_path).write_job(Job("", (), settings(exchange=True, rounds=1)))
    llm, match = FakeLLM(), Toy("match")
    llm.script["executor"] = [draft("takes 5")]
    pause(tmp_path, match, rounds=1, is_for_graph=True)
    while waiting := run(capsys, "answer", tmp_path)[1]["waiting"]:
        for request in map(tmp_path.joinpath, waiting):
            reply_file(request).write_text(json.dumps(llm.answer(json.loads(request.read_text()))))
    found, spent = search(tmp_path, match, exchange=True, rounds=1, is_for_graph=True)
    assert found["match"].code == "takes 5"
    # With more rounds, an open stage would ask again.
    assert search(tmp_path, match, exchange=True, is_for_graph=True)[0] == found

    pause(tmp_path, Toy("region"), rounds=1)
    journal = Journal(tmp_path / "journal.jsonl")
    first, second = (
        AgentStage(settings(), journal, "net", is_for_graph=it) for it in (True, False)
    )
    total = settings().agents.tokens
    assert [it.opening.briefs[0].tokens for it in (first, second)] == [
        total // 2,
        total - spent.tokens,
    ]
    assert second.account == spent
