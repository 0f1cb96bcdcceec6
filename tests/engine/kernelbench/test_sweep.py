from kernelopt.engine.core.protocol import Footprints
from kernelopt.engine.kernelbench.sweep import order_hardest_first


def test_the_largest_and_the_deepest_problems_take_turns_to_start():
    found = Footprints(0, largest_bytes=(1, 9, 8, 2, 3), operations=(1, 2, 3, 90, 80))
    assert order_hardest_first("abcde", found) == list("bdcea")
