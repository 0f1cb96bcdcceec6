import pytest

from kernelopt.engine.kernelbench import table
from kernelopt.engine.kernelbench.table import Row


def test_the_halves_are_reported_apart_each_with_its_roofline():
    rows = [
        Row(1, 1, "a", "improved", 4.0, limit=9.0),
        Row(1, 3, "b", "kept", limit=1.0),
        Row(1, 2, "c", "improved", 2.0, limit=3.0),
    ]
    found = {m.half: (m.improved, m.speedup, m.limit) for m in table.compute_means(rows)}
    assert found == {
        "all": pytest.approx((2, 2, 3)),
        "odd": pytest.approx((1, 2, 3)),
        "even": pytest.approx((1, 2, 3)),
    }
