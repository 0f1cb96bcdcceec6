"""The choice of whom to drop, before a validator whose findings are made up."""

from types import SimpleNamespace

import pytest

from kernelopt.engine.core.clock import Clock, OutOfTime
from kernelopt.engine.core.protocol import Failure
from kernelopt.engine.core.types import CaseTiming, Verdict
from kernelopt.engine.gates.verdicts import failed, inconclusive
from kernelopt.engine.processes.client import WorkerFailed
from kernelopt.engine.search import bisect
from kernelopt.engine.search.confirm import Confirmation
from kernelopt.engine.search.site import Winner
from kernelopt.engine.search.validator import Confirmed

CALL_MS = 100.0


def winner(name, saving_ms, is_exact=False, fuses=False):
    site = SimpleNamespace(name=name, weight_with=lambda smaller: 1.0, fuses_with_neighbors=fuses)
    return Winner(site, name, SimpleNamespace(accuracy=() if is_exact else ("x",)), saving_ms, 0)


WINNERS = [winner(name, 1 - at / 100) for at, name in enumerate("abcdefghijklmnop")]


def names(winners):
    return "".join(each.candidate for each in winners)


class FakeValidator:
    min_speedup = 1.03

    def __init__(self, wrong=(), losses=None, share_seen=1.0, probes=100, error=OutOfTime):
        self.wrong, self.losses, self.share_seen = wrong, losses or {}, share_seen
        self.confirmed, self.probes, self.most_probes = [], 0, probes
        self.error = error

    def _gate_3(self, winners):
        for group in self.wrong:
            if set(group) <= set(names(winners)):
                return failed("model", "rms", f"because of {group}")
        return Verdict("model", "passed", "")

    def _timing(self, winners):
        saved_ms = sum(w.saving_ms - self.losses.get(w.candidate, 0) for w in winners)
        after_ms = CALL_MS - self.share_seen * saved_ms
        return (CaseTiming("", CALL_MS, after_ms, CALL_MS / after_ms, 0, 0, 0.002),)

    def _probe(self):
        self.probes += 1
        if self.probes > self.most_probes:
            raise self.error

    def confirm(self, winners):
        self.confirmed.append(names(winners))
        if not (model := self._gate_3(winners)).passed:
            return self._found(winners, model, Verdict("performance", "not-run", ""))
        cases, slow = self._timing(winners), failed("performance", "speedup", "")
        speed = Verdict("performance", "passed", "") if cases[0].speedup > 1.03 else slow
        return self._found(winners, model, speed, cases)

    def _found(self, winners, model, speed, cases=()):
        first = (Verdict(gate, "passed", "") for gate in ("static", "correctness"))
        return Confirmed(winners, Confirmation((*first, model, speed), cases=cases), None)

    def probe_correctness(self, winners):
        self._probe()
        return self._gate_3(winners)

    def probe_speed(self, winners):
        self._probe()
        return self._timing(winners)

    def is_worth_confirming(self, winners):
        return sum(each.saving_ms for each in winners) > 1.5


def settle(validator, winners=WINNERS):
    settled = bisect.confirm_and_bisect(
        winners[::-1], validator, validator.is_worth_confirming, Clock(600, lambda _: None)
    )
    assert names(settled.winners) == validator.confirmed[-1], (
        "what ships is what was confirmed last"
    )
    return settled, "".join(each.description for each in settled.dropped)


def test_a_sound_set_is_confirmed_once():
    validator = FakeValidator()
    assert settle(validator)[1] == ""
    assert (len(validator.confirmed), validator.probes) == (1, 0)


@pytest.mark.parametrize("culprit", "agp")
def test_one_wrong_winner_among_sixteen_is_found_in_four_probes(culprit):
    validator = FakeValidator(wrong=[culprit])
    settled, dropped = settle(validator)
    assert (dropped, validator.probes, len(validator.confirmed)) == (culprit, 4, 2)
    assert settled.dropped[0].verdict.reason == f"rms: because of {culprit}"
    assert settled.confirmation.performance.passed


def test_of_two_that_fail_only_together_the_lesser_goes():
    assert settle(FakeValidator(wrong=["ck"]))[1] == "k"


def test_the_last_attempt_keeps_only_what_has_passed_a_probe():
    validator = FakeValidator(wrong="fhjln")
    settled, _ = settle(validator)
    assert names(settled.winners) == "abcdegi" and settled.confirmation.performance.passed
    assert len(validator.confirmed) == bisect.MAX_CONFIRMATIONS


def test_when_time_runs_out_the_part_known_to_pass_is_confirmed():
    settled, dropped = settle(FakeValidator(wrong="n", probes=1))
    assert (names(settled.winners), dropped) == ("abcdefgh", "ijklmnop")
    assert "no time" in settled.dropped[0].verdict.reason


@pytest.mark.parametrize("later_confirms, confirmations", [(0, 2), (3, 1)])
def test_bisection_leaves_a_later_stage_its_time(later_confirms, confirmations):
    class Stepped(Clock):
        @property
        def elapsed_s(self):
            return 100.0 * len(validator.confirmed)

    validator, clock = FakeValidator(losses={"e": 15}), Stepped(450, lambda _: None)
    is_worthwhile = validator.is_worth_confirming
    bisect.confirm_and_bisect(WINNERS, validator, is_worthwhile, clock, later_confirms)
    assert len(validator.confirmed) == confirmations


def test_a_winner_that_slows_the_call_is_dropped():
    settled, dropped = settle(FakeValidator(losses={"e": 15}))
    assert dropped == "e" and settled.confirmation.performance.passed
    assert "makes the whole call 14 ms slower" in settled.dropped[0].verdict.reason


TAPERING = [winner(name, 8 / 2**at) for at, name in enumerate("abcdefgh")]


def test_small_winners_go_with_a_culprit_since_they_may_hide_another():
    settled, dropped = settle(FakeValidator(losses={"e": 15, "g": 15}), TAPERING)
    assert (sorted(dropped), settled.confirmation.stopped_at) == ([*"efgh"], None)
    assert "faster with only the 4 that save most" in settled.dropped[-1].verdict.reason


def test_small_winners_that_each_cost_less_than_the_noise_go_together():
    small = [winner(chr(at), 0.01) for at in range(ord("A"), ord("A") + 30)]
    validator = FakeValidator(losses={each.candidate: 0.15 for each in small})
    settled, _ = settle(validator, [winner("a", 6), winner("b", 0.5), *small])
    assert len(settled.winners) == 16 and settled.confirmation.performance.passed


def test_a_prefix_that_is_too_slow_to_pass_keeps_the_winners_after_the_culprit():
    winners = [winner(name, ms) for name, ms in zip("abcd", (1.5, 1.2, 0.6, 0.5), strict=True)]
    settled, dropped = settle(FakeValidator(losses={"c": 2}), winners)
    assert dropped == "c" and settled.confirmation.performance.passed


@pytest.mark.parametrize("error", [OutOfTime, WorkerFailed(Failure("crash", ""))])
def test_when_the_probes_end_early_the_fastest_prefix_is_confirmed(error):
    settled, dropped = settle(FakeValidator(losses={"n": 15}, probes=1, error=error))
    assert dropped == "ijklmnop" and settled.confirmation.performance.passed


REWRITES = [winner(name, ms, fuses=True) for name, ms in zip("abcd", (20, 5, 2, 1), strict=True)]


@pytest.mark.parametrize(
    ("losses", "dropped", "probes"),
    [
        ({}, "", 0),
        ({"a": 2}, "", 0),
        ({"a": 5}, "", 1),
        ({"c": 4}, "c", 2),
        ({"a": 5, "d": 3}, "d", 2),
    ],
)
def test_a_rewrite_that_loses_does_not_hide_in_a_set_that_passes(losses, dropped, probes):
    validator = FakeValidator(losses=losses)
    settled, found = settle(validator, REWRITES)
    assert (found, validator.probes) == (dropped, probes) and not settled.confirmation.stopped_at


@pytest.mark.parametrize(("rule", "shipped"), [("memory", "abcd"), ("rms", "ab")])
def test_a_set_that_passed_stays_unless_a_part_of_it_is_then_seen_to_be_wrong(rule, shipped):
    class FailsLater(FakeValidator):
        def _gate_3(self, winners):
            fails = len(self.confirmed) > 1 and "d" in names(winners)
            return failed("model", rule, "") if fails else super()._gate_3(winners)

    validator = FailsLater(losses={"c": 4})
    settled = bisect.confirm_and_bisect(REWRITES, validator, bool, Clock(600, lambda _: None))
    assert names(settled.winners) == shipped and not settled.confirmation.stopped_at


def test_a_gain_that_does_not_show_gets_no_second_try_at_gate_4():
    validator = FakeValidator(share_seen=0.1)
    assert settle(validator)[1] == "" and len(validator.confirmed) == 1


def test_gate_4_is_never_tried_a_third_time():
    validator = FakeValidator(losses=dict.fromkeys("bfk", 20))
    settled, _ = settle(validator)
    assert len(validator.confirmed) == 2 and not settled.confirmation.performance.passed


def test_a_model_that_only_equal_bits_can_pass_keeps_its_exact_winners():
    class Powerless(FakeValidator):
        def _gate_3(self, winners):
            if "b" in names(winners):
                return inconclusive("model", "power", "")
            return super()._gate_3(winners)

    winners = [winner("a", 3, is_exact=True), winner("b", 2), winner("c", 1, is_exact=True)]
    assert settle(Powerless(), winners)[1] == "b"
