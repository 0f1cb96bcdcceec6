"""Describes the GPU, or the lack of one, and times work on it."""

import contextlib
import functools
import logging
import platform
import time
from collections.abc import Callable, Iterable, Iterator

import torch

from kernelopt.engine.core.types import Environment
from kernelopt.engine.worker import compat

log = logging.getLogger(__name__)

# Long enough for the host to queue an event, a call and an event before the GPU gets to them.
HEAD_START_CYCLES = 500_000
MAX_INTERPRETED_ELEMENTS = 1 << 20
MATMUL_SIDE = 4096  # enough to fill any GPU, and a few milliseconds on the smallest


@functools.cache
def has_gpu() -> bool:
    return torch.cuda.is_available() and torch.version.hip is None


def current() -> torch.device:
    return torch.device("cuda", 0) if has_gpu() else torch.device("cpu")


def stream() -> int:
    return int(torch.cuda.current_stream().cuda_stream) if has_gpu() else 0


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def is_usable() -> bool:
    """Return False after an error, such as an illegal address, that ruins the CUDA context."""
    try:
        synchronize()
    except RuntimeError as error:
        log.debug("the CUDA context is lost: %s", error)
        return False
    return True


@contextlib.contextmanager
def tolerate(what: str, *errors: type[BaseException]) -> Iterator[None]:
    """Log and suppress `errors`, unless they have left the GPU unusable."""
    try:
        yield
    except errors as error:
        if not is_usable():
            raise
        log.debug("gave up %s: %s: %s", what, type(error).__name__, error)
        # The frames may hold tensors that the next step has no room for.
        error.__traceback__ = (error.__cause__ or error).__traceback__ = None


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Hide the launches inside the block from Nsight Compute, if it is watching."""
    if has_gpu():
        torch.cuda.profiler.stop()
    yield
    if has_gpu():
        torch.cuda.profiler.start()


def refuse_large(tensors: Iterable[torch.Tensor]) -> str | None:
    """Return why Triton's interpreter would take too long on these tensors, if it would."""
    numel, limit = max((t.numel() for t in tensors), default=0), MAX_INTERPRETED_ELEMENTS
    reason = f"it has a tensor of {numel:,} elements, and the interpreter's limit is {limit:,}"
    return reason if numel > limit else None


@functools.cache
def environment() -> Environment:
    import triton

    versions = (str(torch.__version__), triton.__version__, platform.python_version())
    if not has_gpu():
        return Environment(*versions)
    major, minor = torch.cuda.get_device_capability()
    gpu = (torch.cuda.get_device_name(), 10 * major + minor, _measure_bandwidth())
    return Environment(*versions, *gpu, torch.cuda.get_device_properties(0).multi_processor_count)


def wait_for_quiet() -> None:
    """Every timing starts here. On a shared GPU, the lock replaces this with its own wait."""


class Stopwatch:
    """A stopwatch measures the GPU time of the work queued in its `with`, without launch delays."""

    def __init__(self) -> None:
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)

    def __enter__(self) -> "Stopwatch":
        wait_for_quiet()
        compat.sleep_on_gpu(HEAD_START_CYCLES)
        self._start.record()
        return self

    def __exit__(self, *exception: object) -> None:
        self._end.record()

    @property
    def ms(self) -> float:
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end))


def gpu_ms(work: Callable[[], object]) -> float:
    with Stopwatch() as stopwatch:
        work()
    return stopwatch.ms


def cold_gpu_ms(work: Callable[[], object], head_start_cycles: int) -> float:
    """Return the GPU time of `work` with a cold L2, and the host so many cycles ahead."""
    flush_l2()
    compat.sleep_on_gpu(head_start_cycles)
    return gpu_ms(work)


def wall_ms(work: Callable[[], object]) -> float:
    """Return the time until every stream is idle again, launch overhead included."""
    wait_for_quiet()
    _synchronize()
    start = _now()
    work()
    _synchronize()
    return (_now() - start) * 1e3


def host_ms(work: Callable[[], object]) -> float:
    """Return the time that the host takes to queue the work, starting from an idle GPU."""
    wait_for_quiet()
    _synchronize()
    start = _now()
    work()
    return (_now() - start) * 1e3


# Bound before any candidate is imported, so that none can swap them.
_now = time.perf_counter
_synchronize = compat.native_synchronize or synchronize


def peak_bytes(work: Callable[[], object]) -> int:
    """Return the work's peak memory, on top of what is held between calls, such as weights."""
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_stats()["requested_bytes.all.current"]
    work()
    return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - held)


def release_memory() -> None:
    """Give cached memory back if the GPU is half full, since the sanitizer's worker needs it."""
    if torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        if free < total / 2:
            torch.cuda.empty_cache()


def l2_bytes() -> int:
    return int(torch.cuda.get_device_properties(0).L2_cache_size)


@functools.cache
def _l2_sized_buffer() -> torch.Tensor:
    return torch.zeros(l2_bytes() // 2, device=current())


def flush_l2() -> None:
    """Evict L2 by reading. A write would leave dirty lines for the timed call to pay for."""
    wait_for_quiet()
    _l2_sized_buffer().sum()


@functools.cache
def launch_ms() -> float:
    """Return what the stopwatch shows for a kernel that does nothing."""
    one = torch.zeros(1, device=current())
    return min(gpu_ms(one.zero_) for _ in range(15))


@functools.cache
def operations_per_byte() -> float:
    """Return how many fp16 operations a large matmul does while the GPU could move one byte."""
    generator = torch.Generator(current()).manual_seed(0)
    factor = torch.empty(MATMUL_SIDE, MATMUL_SIDE, dtype=torch.float16, device=current())
    factor.normal_(generator=generator)  # zeros draw less power, and so flatter the GPU
    product = torch.mm(factor, factor.T)
    best_ms = min(gpu_ms(lambda: torch.mm(factor, factor.T, out=product)) for _ in range(5))
    return 2 * MATMUL_SIDE**3 / best_ms / ((environment().bandwidth_gbs or 0.0) * 1e6)


def _measure_bandwidth() -> float:
    size = min(1 << 30, torch.cuda.mem_get_info()[0] // 4)
    source = torch.randint(255, (size,), dtype=torch.uint8, device=current())
    target = torch.empty_like(source)
    return 2 * size / min(gpu_ms(lambda: target.copy_(source)) for _ in range(10)) / 1e6
