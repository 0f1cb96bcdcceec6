from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from kernelopt.engine.core.protocol import ACQUIRE_GPU_LOCK, RELEASE_GPU_LOCK
from kernelopt.engine.worker.system import cores
from kernelopt.engine.worker.system.gpu_lock import GpuLock


def test_a_compile_gives_the_lock_up_only_in_the_thread_that_has_it(monkeypatch):
    monkeypatch.setattr(cores, "move_threads", lambda to_reserved: None)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    said = []
    lock = GpuLock(SimpleNamespace(write=said.append, flush=tuple, readline=bytes))
    compile_kernel = lock._released()(lambda: said.append("compiled"))
    lock.acquire()
    with ThreadPoolExecutor() as pool:
        pool.submit(compile_kernel).result()
    assert said == [ACQUIRE_GPU_LOCK, "compiled"]
    compile_kernel()
    assert said[2:] == [RELEASE_GPU_LOCK, "compiled", ACQUIRE_GPU_LOCK]
