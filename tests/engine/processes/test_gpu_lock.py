import contextlib
import fcntl
import threading
from types import SimpleNamespace

import pytest

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.protocol import (
    ACQUIRE_GPU_LOCK,
    ACQUIRE_GPU_TURN,
    ACQUIRE_SHARED_GPU_LOCK,
    RELEASE_GPU_LOCK,
)
from kernelopt.engine.core.types import Host
from kernelopt.engine.processes.client import Worker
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


def test_two_workers_keep_it_together_although_each_compiles_meanwhile(tmp_path, monkeypatch):
    def fail_to_wait(seconds):
        pytest.fail("one waits for the other")

    def is_free():
        with (tmp_path / "lock").open("ab") as other, contextlib.suppress(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return True

    monkeypatch.setattr("time.sleep", fail_to_wait)
    monkeypatch.setattr(Worker, "ask", lambda worker, _: worker._lock.serve(RELEASE_GPU_LOCK))
    host = Host(gpu_lock=str(tmp_path / "lock"))
    workspace = SimpleNamespace(host=host, clock=Clock(10, print), private=tmp_path)
    head, base = Worker(workspace), Worker(workspace)
    with head.keep_gpu_lock(), base.keep_gpu_lock(beside=head):
        for worker in (base, head, base):
            assert not is_free()
            worker._lock.serve(RELEASE_GPU_LOCK)
            worker._lock.serve(ACQUIRE_GPU_LOCK)
    assert is_free()
    base._lock.serve(ACQUIRE_GPU_LOCK)
    assert not is_free()
    base.close()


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
