import threading

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.processes.gpu_lock import GpuLock


def test_shared_holders_overlap_and_an_exclusive_one_waits_for_the_last(tmp_path):
    clock = Clock(10, print)
    first, second, exclusive = (GpuLock(str(tmp_path / "lock"), clock) for _ in range(3))
    first.acquire(shared=True)
    second.acquire(shared=True)
    waiting = threading.Thread(target=exclusive.acquire)
    waiting.start()
    first.release()
    waiting.join(0.3)
    assert not exclusive.is_held
    second.release()
    waiting.join()
    assert exclusive.is_held and clock.elapsed_s < 0.3
    exclusive.release()


def test_acquiring_again_does_not_wait_for_ones_own_lock(tmp_path):
    lock = GpuLock(str(tmp_path / "lock"), Clock(10, print))
    lock.acquire()
    again = threading.Thread(target=lock.acquire, daemon=True)
    again.start()
    again.join(5)
    assert lock.is_held and not again.is_alive()
    lock.release()
