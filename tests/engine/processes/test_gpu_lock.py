import fcntl
import threading

import pytest

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.protocol import (
    ACQUIRE_GPU_TURN,
    ACQUIRE_SHARED_GPU_LOCK,
    RELEASE_GPU_LOCK,
)
from kernelopt.engine.processes.gpu_lock import GpuLock


def test_shared_holders_overlap_and_an_exclusive_one_waits_for_the_last(tmp_path):
    clock = Clock(10, print)
    first, second, exclusive = (GpuLock(str(tmp_path / "lock"), clock) for _ in range(3))
    first.acquire(shared=True)
    second.acquire(shared=True)
    first.release()
    was_held = []
    waiting = threading.Timer(0.3, lambda: (was_held.append(exclusive.is_held), second.release()))
    waiting.start()
    started_s = clock.elapsed_s
    exclusive.acquire()
    waited_s = clock.elapsed_s - started_s
    waiting.join()
    assert was_held == [False] and exclusive.is_held and waited_s < 0.2
    exclusive.release()


def test_acquiring_again_does_not_wait_for_ones_own_lock(tmp_path):
    lock = GpuLock(str(tmp_path / "lock"), Clock(10, print))
    lock.acquire()
    again = threading.Thread(target=lock.acquire, daemon=True)
    again.start()
    again.join(5)
    assert lock.is_held and not again.is_alive()
    lock.release()


def test_two_that_have_joined_hold_it_together_against_all_others(tmp_path):
    first, second = (GpuLock(str(tmp_path / "lock"), Clock(10, print)) for _ in range(2))
    second.join(first)
    assert first.is_held and second.is_held
    with (tmp_path / "lock").open("ab") as other:
        with pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
        second.release()
        first.release()
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_turns_overlap_with_shares_but_not_with_each_other(tmp_path):
    first, second, sharer = (GpuLock(str(tmp_path / "lock"), Clock(10, print)) for _ in range(3))
    first.serve(ACQUIRE_GPU_TURN)
    waiting = threading.Thread(target=second.serve, args=(ACQUIRE_GPU_TURN,), daemon=True)
    waiting.start()
    sharer.serve(ACQUIRE_SHARED_GPU_LOCK)
    waiting.join(0.1)
    assert (first.is_held, sharer.is_held, second.is_held) == (True, True, False)
    first.serve(RELEASE_GPU_LOCK)
    waiting.join(5)
    assert second.is_held
    for lock in (second, sharer):
        lock.release()
