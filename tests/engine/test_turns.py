import threading

from kernelopt.engine.clock import Clock
from kernelopt.engine.turns import Turn


def test_shares_overlap_and_a_whole_turn_waits_for_the_last_of_them(tmp_path):
    clock = Clock(10, print)
    first, second, whole = (Turn(str(tmp_path / "lock"), clock) for _ in range(3))
    first.take(shared=True)
    second.take(shared=True)
    waiting = threading.Thread(target=whole.take)
    waiting.start()
    first.give_up()
    waiting.join(0.3)
    assert not whole.is_ours
    second.give_up()
    waiting.join()
    assert whole.is_ours and clock.elapsed_s < 0.3
    whole.give_up()
