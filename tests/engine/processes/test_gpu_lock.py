import threading

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.processes.gpu_lock import GpuLock


def test_shares_overlap_and_a_whole_turn_waits_for_the_last_of_them(tmp_path):
    clock = Clock(10, print)
    first, second, whole = (GpuLock(str(tmp_path / "lock"), clock) for _ in range(3))
    first.acquire(shared=True)
    second.acquire(shared=True)
    waiting = threading.Thread(target=whole.acquire)
    waiting.start()
    first.release()
    waiting.join(0.3)
    assert not whole.is_held
    second.release()
    waiting.join()
    assert whole.is_held and clock.elapsed_s < 0.3
    whole.release()


def test_asking_again_does_not_wait_for_ones_own_turn(tmp_path):
    turn = GpuLock(str(tmp_path / "lock"), Clock(10, print))
    turn.acquire()
    again = threading.Thread(target=turn.acquire, daemon=True)
    again.start()
    again.join(5)
    assert turn.is_held and not again.is_alive()
    turn.release()
