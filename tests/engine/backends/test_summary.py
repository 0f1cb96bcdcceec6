import pytest

from kernelopt.engine.backends.summary import explain_no_gain
from kernelopt.engine.gates.verdicts import failed
from kernelopt.engine.store.journal import Trial

BASELINE = Trial("net", "region", "own", "screen", "compiler", "")


def refused(rule):
    return Trial("net", "region", rule, "gates", "compete", "", failed("correctness", rule, ""))


@pytest.mark.parametrize("expected_speedup", [None, 1.009])
def test_a_kept_target_counts_the_candidates_that_ran_out_of_memory(expected_speedup):
    trials = [BASELINE, refused("rms")]
    assert "memory" not in explain_no_gain("1 candidate", trials, expected_speedup)
    trials.append(refused("memory"))
    assert "1 ran out of memory" in explain_no_gain("2 candidates", trials, expected_speedup)


@pytest.mark.parametrize("trials", [[], [BASELINE]])
def test_a_target_with_no_candidate_does_not_blame_any(trials):
    assert explain_no_gain("0 candidates", trials, None) == "no rule had a candidate for it"
