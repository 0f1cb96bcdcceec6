import os
from concurrent.futures import ThreadPoolExecutor

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.store import tuning_cache
from kernelopt.engine.store.tuning_cache import Memory, Recollection, Remembered, Topic

TOPIC = Topic("model", "softmax", "NVIDIA H200")


def winner(case, payload=None):
    return Remembered(case, payload or {"warps": [4, 8]}, "configs", "more warps", 1.2)


def test_another_run_recalls_a_family_on_the_same_card_only(tmp_path):
    Memory(tmp_path).remember(TOPIC, winner("a"))
    Memory(tmp_path).learn(TOPIC, ["wide  blocks\nspill", " "])
    later = Memory(tmp_path)
    assert later.recall(TOPIC) == Recollection((winner("a"),), ("wide blocks spill",))
    assert later.recall(Topic("model", "softmax", "NVIDIA A100")) == Recollection()
    assert later.recall(Topic("helion", "softmax", "NVIDIA H200")) == Recollection()


def test_a_family_keeps_the_latest_winner_of_its_latest_cases(tmp_path):
    kept = Memory(tmp_path)
    for case in "abcdec":
        kept.remember(TOPIC, winner(case))
    kept.remember(TOPIC, winner("huge", "x" * tuning_cache.LARGEST_WINNER))
    kept.learn(TOPIC, [f"{n} " + "y" * 1000 for n in range(100)])
    known = kept.recall(TOPIC)
    assert [each.case for each in known.winners] == ["c", "e", "d", "b"]
    assert [len(each) for each in known.lessons] == [
        tuning_cache.LONGEST_LESSON
    ] * tuning_cache.MOST_LESSONS


def test_the_family_unused_for_longest_goes_first(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning_cache, "MOST_FAMILIES", 2)
    kept, topics = Memory(tmp_path), [Topic("model", family, None) for family in "abc"]
    for topic in topics[:2]:
        kept.learn(topic, ["lesson"])
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))
    kept.recall(topics[0])
    kept.learn(topics[2], ["lesson"])
    assert [bool(kept.recall(topic).lessons) for topic in topics] == [True, False, True]


def test_runs_at_the_same_time_lose_nothing(tmp_path):
    lessons = [str(n) for n in range(tuning_cache.MOST_LESSONS)]
    with ThreadPoolExecutor(len(lessons)) as pool:
        list(pool.map(lambda lesson: Memory(tmp_path).learn(TOPIC, [lesson]), lessons))
    assert sorted(Memory(tmp_path).recall(TOPIC).lessons) == lessons


def test_a_damaged_or_unwritable_memory_holds_nothing(tmp_path):
    kept = Memory(tmp_path)
    kept.learn(TOPIC, ["first"])
    [file] = tmp_path.glob("*.json")
    for content in ('{"winners": [', "[]", '{"version": 2, "lessons": ["newer"]}'):
        file.write_text(content)
        assert kept.recall(TOPIC) == Recollection()
    unwritable = Memory(file / "below-a-file")
    unwritable.learn(TOPIC, ["lost"])
    assert unwritable.recall(TOPIC) == Recollection()


def test_projects_share_no_memory_and_workers_cannot_reach_it(tmp_path, monkeypatch):
    monkeypatch.delenv("KERNELOPT_MEMORY")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    clock = Clock(10, print)
    with open_workspace(tmp_path / "one", Host(), clock) as workspace:
        workspace.tuning_cache.learn(TOPIC, ["private"])
        [file] = tmp_path.rglob("*.json")
        shown = (workspace.cache, workspace.scratch, *workspace.readable)
        assert not any(file.is_relative_to(folder) for folder in shown)
    for project, lessons in (("one", ("private",)), ("two", ())):
        with open_workspace(tmp_path / project, Host(), clock) as workspace:
            assert workspace.tuning_cache.recall(TOPIC).lessons == lessons
