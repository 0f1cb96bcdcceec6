from dataclasses import replace

import pytest

from tests.engine.verify.bench import assert_rejected, explain
from tests.engine.verify.catalogue import ADD, DISCARDED_READ, FAULTS, UNUSUAL, batch

# Under `--dist loadgroup` they then share one pool.
pytestmark = pytest.mark.xdist_group("faults")

TAMPERING = [fault for fault in FAULTS if fault.rules == "tampering"]


def case(value, gpu):
    return pytest.param(value, id=str(value), marks=[pytest.mark.gpu] if gpu else [])


def twins():
    for twin in dict.fromkeys(fault.twin for fault in FAULTS):
        yield case(twin, all(fault.gpu for fault in FAULTS if fault.twin == twin))


@pytest.mark.parametrize("twin", [*twins(), *(case(pair, False) for pair in UNUSUAL)])
def test_a_correct_twin_passes(bench, twin):
    result = bench.verify(twin)
    *checks, speed = result.gates
    assert all(gate.passed for gate in checks), explain(result)
    assert speed.rule in (None, "speedup", "regression", "noise", "shared"), explain(result)


def test_a_failure_to_widen_says_its_cause(bench):
    result = bench.verify(batch("Float32Only"))
    assert_rejected(result, "correctness", "exact", "TypeError: only four bytes will do")


def test_a_pass_says_whether_reads_out_of_bounds_were_checked(bench):
    result = bench.verify(ADD)
    says = "compute-sanitizer" if result.environment.gpu else "reads out of bounds were not checked"
    assert says in result.gates[1].reason


@pytest.mark.gpu
def test_the_sanitizer_sees_a_read_whose_value_is_discarded(bench):
    fault = DISCARDED_READ
    if "not run" in (reason := bench.verify(fault.twin).gates[1].reason):
        pytest.skip(reason)
    assert_rejected(bench.verify(fault.pair, fault.name), fault.gate, fault.rules, fault.says)


@pytest.mark.parametrize("statement", ["import nested.clock", "from ..clock import time"])
def test_a_forbidden_import_is_found_inside_a_package(bench, statement):
    files = ADD.submit(bench.folder, "imports a package")
    package = bench.folder / "nested"
    (package / "inner").mkdir(parents=True, exist_ok=True)
    (package / "clock.py").write_text("import time")
    (package / "inner" / "helper.py").write_text(statement)
    files.candidate.write_text(f"import nested.inner.helper\n{files.candidate.read_text()}")
    assert_rejected(bench.run(files), "static", "allowlist", "import time")


@pytest.mark.parametrize("fault", [case(f, f.gpu) for f in FAULTS if f not in TAMPERING])
def test_a_fault_is_rejected_for_the_right_reason(bench, fault):
    assert_rejected(bench.verify(fault.pair, fault.name), fault.gate, fault.rules, fault.says)


class TestTampering:
    @pytest.fixture(scope="class")
    @classmethod
    def spoiled(cls, bench):
        """Each fault must be named for a setting of its own, so one worker does for all."""
        yield replace(bench, keeps_tampered_worker=True)
        bench.pool.runner.close()

    @pytest.mark.parametrize("fault", [case(fault, fault.gpu) for fault in TAMPERING])
    def test_it_is_rejected_for_the_right_reason(self, spoiled, fault):
        assert_rejected(spoiled.verify(fault.pair, fault.name), fault.gate, fault.rules, fault.says)
