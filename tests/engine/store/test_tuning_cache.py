import os
from concurrent.futures import ThreadPoolExecutor

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.workspace import open_workspace
from kernelopt.engine.store import tuning_cache
from kernelopt.engine.store.tuning_cache import CachedWinner, CacheEntry, CacheKey, TuningCache

TOPIC = CacheKey("model", "softmax", "NVIDIA H200")


def winner(case, payload=None):
    return CachedWinner(case, payload or {"warps": [4, 8]}, "configs", "more warps", 1.2)


def test_another_run_recalls_a_family_on_the_same_card_only(tmp_path):
    TuningCache(tmp_path).add_winner(TOPIC, winner("a"))
    TuningCache(tmp_path).add_lessons(TOPIC, ["wide  blocks\nspill", " "])
    later = TuningCache(tmp_path)
    assert later.get(TOPIC) == CacheEntry((winner("a"),), ("wide blocks spill",))
    assert later.get(CacheKey("model", "softmax", "NVIDIA A100")) == CacheEntry()
    assert later.get(CacheKey("helion", "softmax", "NVIDIA H200")) == CacheEntry()


def test_a_family_keeps_the_latest_winner_of_its_latest_cases(tmp_path):
    kept = TuningCache(tmp_path)
    for case in "abcdec":
        kept.add_winner(TOPIC, winner(case))
    kept.add_winner(TOPIC, winner("huge", "x" * tuning_cache.MAX_WINNER_BYTES))
    kept.add_lessons(TOPIC, [f"{n} " + "y" * 1000 for n in range(100)])
    known = kept.get(TOPIC)
    assert [each.case for each in known.winners] == ["c", "e", "d", "b"]
    assert [len(each) for each in known.lessons] == [
        tuning_cache.MAX_LESSON_LENGTH
    ] * tuning_cache.MAX_LESSONS


def test_the_family_unused_for_longest_goes_first(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning_cache, "MAX_FAMILIES", 2)
    kept, topics = TuningCache(tmp_path), [CacheKey("model", family, None) for family in "abc"]
    for topic in topics[:2]:
        kept.add_lessons(topic, ["lesson"])
    for file in tmp_path.iterdir():
        os.utime(file, (0, 0))
    kept.get(topics[0])
    kept.add_lessons(topics[2], ["lesson"])
    assert [bool(kept.get(topic).lessons) for topic in topics] == [True, False, True]


def test_runs_at_the_same_time_lose_nothing(tmp_path):
    lessons = [str(n) for n in range(tuning_cache.MAX_LESSONS)]
    with ThreadPoolExecutor(len(lessons)) as pool:
        list(pool.map(lambda lesson: TuningCache(tmp_path).add_lessons(TOPIC, [lesson]), lessons))
    assert sorted(TuningCache(tmp_path).get(TOPIC).lessons) == lessons


def test_a_damaged_or_unwritable_memory_holds_nothing(tmp_path):
    kept = TuningCache(tmp_path)
    kept.add_lessons(TOPIC, ["first"])
    [file] = tmp_path.glob("*.json")
    for content in ('{"winners": [', "[]", '{"version": 2, "lessons": ["newer"]}'):
        file.write_text(content)
        assert kept.get(TOPIC) == CacheEntry()
    unwritable = TuningCache(file / "below-a-file")
    unwritable.add_lessons(TOPIC, ["lost"])
    assert unwritable.get(TOPIC) == CacheEntry()


def test_projects_share_no_memory_and_workers_cannot_reach_it(tmp_path, monkeypatch):
    monkeypatch.delenv("KERNELOPT_MEMORY")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    clock = Clock(10, print)
    with open_workspace(tmp_path / "one", Host(), clock) as workspace:
        workspace.tuning_cache.add_lessons(TOPIC, ["private"])
        [file] = tmp_path.rglob("*.json")
        shown = (workspace.cache, workspace.scratch, *workspace.readable)
        assert not any(file.is_relative_to(folder) for folder in shown)
    for project, lessons in (("one", ("private",)), ("two", ())):
        with open_workspace(tmp_path / project, Host(), clock) as workspace:
            assert workspace.tuning_cache.get(TOPIC).lessons == lessons
