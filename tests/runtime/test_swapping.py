import json

import pytest

pytestmark = pytest.mark.xdist_group("runtime")


def test_it_swaps_in_a_cold_compile_and_after_a_cache_hit(facts):
    seen = [
        (facts[use]["from_cache"], facts[use]["hits"], facts[use]["log"])
        for use in ("cold", "cached")
    ]
    assert seen == [(False, 1, []), (True, 2, [])]


def test_memory_recycled_inside_the_window_is_replaced_by_new(facts):
    assert "# reuse" in facts["disabled"]["wrapper"]
    assert "_kernelopt_own_memory" in facts["cold"]["wrapper"]


def test_disabled_it_gets_the_stock_source_from_the_cache(facts):
    disabled = facts["disabled"]
    assert (disabled["hits"], disabled["from_cache"]) == (0, True)
    assert "kernelopt_site" not in disabled["wrapper"]


@pytest.mark.parametrize(
    "use, hits, cause",
    [
        ("other batch", 0, "other shapes"),
        ("dynamic", 2, "other sizes"),
        ("other torch", 0, "nothing was verified for torch"),
        ("broken data", 0, "JSONDecodeError"),
        ("broken kernel", 0, "SyntaxError"),
        ("behind a copy that misses", 1, "other shapes"),
    ],
)
def test_a_mismatch_falls_back_and_is_logged_once(facts, use, hits, cause):
    assert facts[use]["hits"] == hits
    [message] = facts[use]["log"]
    assert cause in message


def test_an_input_that_shares_memory_with_a_written_one_gets_the_compilers_kernel(facts):
    [miss] = facts["shared memory"]["misses"]
    assert facts["shared memory"]["hits"] == [1, 1] and "buffers" in miss


def test_strict_mode_raises_instead(facts):
    assert "verified for other shapes" in facts["strict"]["raised"]


def test_two_copies_launch_the_replacement_once(facts):
    assert (facts["two copies"]["hits"], facts["two copies"]["log"]) == (1, [])


def test_an_entry_without_bodies_still_swaps(facts):
    assert (facts["without bodies"]["hits"], facts["without bodies"]["log"]) == (1, [])


@pytest.mark.parametrize("use, misses", [("another model", 0), ("the same names", 1)])
def test_an_unmatched_model_runs_its_stock_code_and_compiles_as_fast(facts, use, misses):
    wrapper = facts[use]["wrapper"]
    assert "triton_" in wrapper and "kernelopt" not in wrapper.split("def call")[1]
    assert len(facts[use]["misses"]) == misses and facts[use]["share"] < 0.01


@pytest.mark.parametrize(
    "use, launches, fallbacks, cause",
    [
        ("cold", 1, 0, None),
        ("dynamic", 2, 2, "other sizes"),
        ("other torch", 0, 0, "torch 2.0.0"),
        ("broken kernel", 0, 0, "SyntaxError"),
        ("behind a copy that misses", 0, 0, "other shapes"),
    ],
)
def test_the_status_says_what_ran_and_why_the_rest_did_not(facts, use, launches, fallbacks, cause):
    [entry] = facts[use]["status"]["replacements"]
    assert (entry["launches"], entry["fallbacks"]) == (launches, fallbacks)
    assert cause in entry["reason"] if cause else entry["reason"] is None


def test_an_entry_names_the_line_that_it_comes_from(patched):
    [file] = patched["static"].glob("*/targets/*.json")
    [entry] = json.loads(file.read_text())["replacements"]
    lines = (patched["static"] / "net.py").read_text().splitlines()
    [at] = [at for at, line in enumerate(lines, 1) if ".cos().sum(0)" in line]
    assert entry["sources"] == [f"net.py:{at}"]
