import os
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from kernelopt.engine.core import protocol
from kernelopt.engine.core.protocol import (
    ACQUIRE_GPU_LOCK,
    ACQUIRE_GPU_TURN,
    ACQUIRE_SHARED_GPU_LOCK,
    RELEASE_GPU_LOCK,
)
from kernelopt.engine.worker import compat
from kernelopt.engine.worker.system import cores, device, gpu_lock, variants
from kernelopt.engine.worker.system.gpu_lock import GpuLock


@pytest.fixture
def said():
    return []


@pytest.fixture
def lock(monkeypatch, said):
    """Whatever installing it changes is put back afterwards."""
    monkeypatch.setattr(cores, "move_threads", lambda to_reserved: None)
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    monkeypatch.setattr(device, "has_gpu", lambda: False)
    monkeypatch.setattr(GpuLock, "release_while_compiling", lambda self: None)
    monkeypatch.setattr(compat, "call_after_cuda_init", lambda call: None)
    for owner, name in ((GpuLock, "installed"), (device, "wait_for_quiet"), (variants, "load")):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    return GpuLock(SimpleNamespace(write=said.append, flush=tuple, readline=bytes))


@pytest.mark.parametrize(
    "asked, line",
    [
        (protocol.SwapPatch(""), ACQUIRE_SHARED_GPU_LOCK),
        (protocol.ExamineModel(0, "model"), ACQUIRE_GPU_TURN),
    ],
)
@pytest.mark.parametrize("time", [device.wall_ms, device.host_ms])
def test_work_that_shares_the_gpu_has_it_alone_before_it_times(lock, said, asked, line, time):
    lock.install(lambda _: [time(lambda: said.append("timed")) for _ in range(2)])(asked)
    assert said == [line, RELEASE_GPU_LOCK, ACQUIRE_GPU_LOCK, "timed", "timed"]


def test_nothing_shares_the_gpu_while_cudnn_times_its_algorithms(lock, said, monkeypatch):
    monkeypatch.setattr("torch.backends.cudnn.benchmark", True)
    lock.install(lambda _: None)(protocol.SwapPatch(""))
    assert said == [ACQUIRE_GPU_LOCK]


def test_a_compile_gives_the_lock_up_only_in_the_thread_that_has_it(lock, said):
    compile_kernel = lock._released()(lambda: said.append("compiled"))
    lock.acquire()
    with ThreadPoolExecutor() as pool:
        pool.submit(compile_kernel).result()
    assert said == [ACQUIRE_GPU_LOCK, "compiled"]
    compile_kernel()
    assert said[2:] == [RELEASE_GPU_LOCK, "compiled", ACQUIRE_GPU_LOCK]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_compiler_leaves_the_lock_to_its_parent(lock, said):
    lock.acquire()
    if not (child := os.fork()):
        try:
            lock._released()(tuple)()
            lock.acquire()
        finally:
            os._exit(len(said))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(said) == 1


def test_the_clock_of_a_compile_stops_while_the_lock_is_awaited(lock, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(gpu_lock, "time", SimpleNamespace(monotonic=lambda: sum(now)))
    monkeypatch.setattr(GpuLock, "waited_s", 0.0)
    monkeypatch.setattr(lock._stream, "readline", lambda: now.append(60.0))
    lock.release()
    now.append(2.0)
    lock.acquire()
    assert (sum(now), gpu_lock.read_clock()) == (62.0, 2.0)
