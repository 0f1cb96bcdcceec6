import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from kernelopt.engine.core.clock import Clock
from kernelopt.engine.core.protocol import ACQUIRE_GPU_LOCK, RELEASE_GPU_LOCK
from kernelopt.engine.processes.gpu_lock import GpuLock
from kernelopt.engine.worker.system import cores
from kernelopt.engine.worker.system.gpu_lock import Turns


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


def test_a_compile_gives_the_turn_up_only_in_the_thread_that_has_it(monkeypatch):
    monkeypatch.setattr(cores, "_move_to", lambda some: None)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    said = []
    turns = Turns(SimpleNamespace(write=said.append, flush=tuple, readline=bytes))
    compile_kernel = turns._away(lambda: said.append("compiled"))
    turns.take()
    with ThreadPoolExecutor() as pool:
        pool.submit(compile_kernel).result()
    assert said == [ACQUIRE_GPU_LOCK, "compiled"]
    compile_kernel()
    assert said[2:] == [RELEASE_GPU_LOCK, "compiled", ACQUIRE_GPU_LOCK]
