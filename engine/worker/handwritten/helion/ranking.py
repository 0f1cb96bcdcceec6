"""Answers the search's requests. Every config is generated from one trace of the kernel."""

import functools
import logging
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import helion

from kernelopt.engine.core.helion_protocol import Config, Generate, Generated, Ranked, Suggest, Try
from kernelopt.engine.core.measurements import Screening
from kernelopt.engine.gates import correctness
from kernelopt.engine.worker.errors import describe
from kernelopt.engine.worker.handwritten.helion import calls, generated
from kernelopt.engine.worker.handwritten.helion.space import Space
from kernelopt.engine.worker.handwritten.replay import CallReplay
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.system import device

log = logging.getLogger(__name__)

PAIRS = 9
# A config that is not this near the leader is timed alone, and only a few times.
CLOSE = 1.06
HEAD_START_CYCLES = 1_000_000  # about 0.5 ms: the host has to share its cores with the compiler


def answer(replay: CallReplay, request: Suggest | Generate | Try) -> object:
    kernel = _Bound(replay)
    match request:
        case Suggest():
            space = Space(kernel.bound, kernel.args)
            return tuple(kernel.generate(space.shorten(each)) for each in space.suggest(request))
        case Generate():
            return kernel.generate(request.config)
        case Try():
            return kernel.screen(request.config, request.leader)


class _Bound:
    """This is the baseline, as Helion has traced it for the recorded arguments."""

    def __init__(self, replay: CallReplay) -> None:
        self._replay, self._baseline = replay, cast(calls.ReplayedKernel, replay.arms["baseline"])
        args, kwargs = replay.arguments.args, replay.arguments.kwargs
        self.bound, self.args = self._baseline.bind(*args, **kwargs)

    def generate(self, config: Config) -> Generated:
        try:
            host = self._host(config)
            source = Path(self.bound.get_cached_path(helion.Config(**config))).read_text()
            return Generated(config, generated.list_jobs(host, source, self.args))
        except Exception as error:
            if not device.is_usable():
                raise
            log.debug("%s gives no code: %r", config, error)
            return Generated(config, (), describe(error))

    def screen(self, config: Config, leader: Ranked) -> Screening:
        host = self._host(config)
        positional = self._baseline.positional
        self._replay.arms["candidate"] = lambda *args, **kwargs: host(*positional(*args, **kwargs))
        screening = self._replay.screen()
        if correctness.screen(screening) or not leader.ms:
            return screening
        time_ms = self._time_beside(host, self._host(leader.config), leader.ms)
        return replace(screening, time_ms=time_ms)

    def _host(self, config: Config) -> Callable[..., Any]:
        return cast(Callable[..., Any], self.bound.compile_config(config, allow_print=False))

    def _time_beside(
        self, host: Callable[..., Any], leader: Callable[..., Any], leader_ms: float
    ) -> float:
        alone = min(self._gpu_ms(host) for _ in range(2))
        if not 1 / CLOSE < alone / leader_ms < CLOSE:
            return alone
        ratios = [self._gpu_ms(host) / self._gpu_ms(leader) for _ in range(PAIRS)]
        return leader_ms * statistics.median(ratios)

    def _gpu_ms(self, host: Callable[..., Any]) -> float:
        self._replay.draw(draw.RECORDED, 0)
        return device.cold_gpu_ms(functools.partial(host, *self.args), HEAD_START_CYCLES)
