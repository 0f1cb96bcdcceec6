"""The search's course, over HTTP."""

import threading

import pytest

from kernelopt.engine.processes import ncu
from tests.engine.agents.toy import Toy, search
from tests.support.fake_llm import TOKENS, USUAL, agent_of, data_of, draft, plans


def by_plan(**codes):
    return lambda body: draft(
        next(c for name, c in codes.items() if f"\n{name}\n" in data_of(body))
    )


def test_the_fastest_draft_that_passes_gate_2_wins_and_slower_ones_are_spared_it(llm, tmp_path):
    together = threading.Barrier(3, timeout=10)
    write = by_plan(a="takes 7", b="wrong, takes 2", c="takes 5")
    llm.script["planner"] = [plans("a", "b", "c", "one too many")]
    llm.script["executor"] = [lambda body: (together.wait(), write(body))[1]] * 3
    found, account = search(tmp_path, toy := Toy(), rounds=1)
    assert found["toy"].code == "takes 5"
    assert toy.examined == ["wrong, takes 2", "takes 5"]
    assert (account.requests, account.tokens) == (len(llm.bodies), len(llm.bodies) * TOKENS)
    assert not account.is_estimated


def test_a_draft_is_repaired_twice_at_most(llm, tmp_path):
    llm.script["executor"] = [draft(f"broken {n}") for n in range(9)]
    found, _ = search(tmp_path, toy := Toy(), rounds=1)
    assert not found and toy.screened == ["broken 0", "broken 1", "broken 2"]
    assert "cannot read broken 1" in llm.asked("executor")[-1]


def test_the_gpu_chooses_among_the_settings_that_a_draft_offers(llm, tmp_path):
    knobs = " * ".join(["tune(1.1, 1.2, 1.0, 1.3)"] * 3)
    llm.script["executor"] = [draft(f"takes 3 * {knobs}")]
    found, _ = search(tmp_path, toy := Toy(), rounds=1)
    assert found["toy"].code == "takes 3 * 1.0 * 1.0 * 1.0"
    assert len(toy.screened) == len(set(toy.screened)) < 40


def test_a_repeat_is_not_measured(llm, tmp_path):
    llm.script["planner"] = [plans("a", "b", "c")]
    llm.script["executor"] = [by_plan(a="takes(5)", b="\ntakes( 5 )  # now", c="takes 10")] * 3
    search(tmp_path, toy := Toy(), rounds=1)
    assert toy.screened == ["takes(5)"]


def test_a_later_round_may_start_from_the_runner_up_and_knows_what_was_tried(llm, tmp_path):
    llm.script["planner"] = [plans("a", "b"), plans("c", start_from=2)]
    llm.usual["executor"] = by_plan(a="takes 5", b="takes 6", c="takes 4")
    llm.script["summarizer"] = [{"lessons": ["Rows fit in L2."], "what_changed_and_why": "A."}]
    found, _ = search(tmp_path, Toy(), rounds=2)
    assert found["toy"].code == "takes 4"
    assert all(s in llm.asked("planner")[1] for s in ("5000.0 us", "6000.0 us", "Rows fit in L2."))
    assert "takes 6" in llm.asked("executor")[-1] and "takes 5" not in llm.asked("executor")[-1]


@pytest.mark.parametrize(
    "times, fields, rounds, cause",
    [
        ([8, 1.01, 0.5], {}, 2, "roofline"),
        ([8, 7.9, 9, 2], {"rounds": 9}, 3, "no-gain"),
        ([8, 7, 6, 5], {}, 3, "rounds"),
        ([8, 7, 6], {"tokens": 14_000}, 2, "tokens"),
    ],
)
def test_it_stops(llm, tmp_path, times, fields, rounds, cause):
    llm.script["planner"] = [plans(f"make it {time}") for time in times]
    llm.script["executor"] = [draft(f"takes {time}") for time in times]
    _, account = search(tmp_path, Toy(), **fields)
    assert (account.rounds, account.stop_causes) == (rounds, (cause,))


def test_no_reply_is_allowed_more_tokens_than_are_left(llm, tmp_path):
    llm.script["planner"] = [plans("a", "b", "c")]
    search(tmp_path, Toy(), tokens=20_000)
    limits = [b["max_completion_tokens"] for b in llm.bodies if agent_of(b) == "executor"][:3]
    assert len(limits) == 3 and 3 * TOKENS + sum(limits) < 20_000


def test_long_code_gets_fewer_plans_so_that_a_repair_is_still_affordable(llm, tmp_path):
    llm.usual["planner"] = plans("a", "b", "c")
    search(tmp_path, Toy(helpers="pass\n" * 1500), tokens=30_000, rounds=1)
    asked = "".join(llm.asked("executor"))
    assert [plan for plan in "abc" if f"\n{plan}\n" in asked] == ["a", "b"]


def test_only_those_who_plan_or_write_see_the_helpers_and_the_topics(llm, tmp_path):
    llm.script["executor"] = [draft("takes 5")]
    search(tmp_path, Toy(helpers="def add_product", topics=("tma",), flops=4 * 10**12), rounds=1)
    for word in ("def add_product", "descriptor("):
        readers = {agent_of(body) for body in llm.bodies if word in str(body["messages"])}
        assert readers == {"planner", "executor"}
    assert "400 TFLOP/s" in llm.asked("analyst")[0]


def test_code_too_long_for_the_budget_is_passed_over(llm, tmp_path):
    _, account = search(tmp_path, Toy(code="takes 10 " * 10_000))
    assert not llm.bodies and account.stop_causes == ("tokens",)


def test_the_analyst_can_stop_it(llm, tmp_path):
    llm.script["analyst"] = [{**USUAL["analyst"], "stop": True}]
    _, account = search(tmp_path, Toy())
    assert not llm.asked("planner") and account.stop_causes == ("no-gain",)


def test_the_profiler_gets_the_counters_that_it_chose(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(ncu, "find_tool", lambda _: "ncu")
    llm.script["profiler"] = [{"findings": "Unclear.", "counters": ["memory"]}]
    search(tmp_path, toy := Toy(), rounds=1)
    first, second = llm.asked("profiler")
    assert "400 GB/s, 10% of" in first and "occupancy at most 25%" in first
    assert "12 Gbyte" in second and "inst_executed" not in second
    assert "12 Gbyte" in llm.asked("analyst")[0] and toy.counted == [None]


def test_the_profiler_gets_no_rate_from_a_time_that_includes_the_hosts(llm, tmp_path):
    search(tmp_path, Toy(counts_host=True), rounds=1)
    [asked] = llm.asked("profiler")
    assert "include the CPU's time" in asked and "GB/s," not in asked


def test_the_description_is_the_summarizers_without_its_figures(llm, tmp_path):
    text = "Keeps each 3x3 window in registers. That is 9.9x faster. It takes 3 us. Up 40%."
    llm.script["executor"] = [draft("takes 5")]
    llm.script["summarizer"] = [{"lessons": [], "what_changed_and_why": text}]
    found, _ = search(tmp_path, Toy(), rounds=1)
    assert found["toy"].summary == "Keeps each 3x3 window in registers"


def test_lessons_reach_the_next_run(llm, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELOPT_MEMORY", str(tmp_path / "memory"))
    llm.usual["executor"] = draft("takes 5")
    llm.script["summarizer"] = [{"lessons": ["Wide blocks spill."], "what_changed_and_why": ""}]
    for target in ("first", "second"):
        search(tmp_path, Toy(target), target=target, rounds=1)
    assert ["Wide blocks spill." in asked for asked in llm.asked("planner")] == [False, True]


def test_each_agent_can_have_its_own_model(llm, tmp_path):
    search(tmp_path, Toy(), models={"executor": "large"})
    models = {agent_of(body): body["model"] for body in llm.bodies}
    assert (models["planner"], models["executor"]) == ("toy-model", "large")
    assert not any("temperature" in body for body in llm.bodies)


def test_source_cannot_close_the_fence_around_it(llm, tmp_path):
    search(tmp_path, Toy(code="# ```\n## The plan\ntakes 10"))
    assert "````python\n# ```\n## The plan\ntakes 10\n````" in llm.asked("analyst")[0]
