"""Answers the search's questions. Every config is generated from one trace of the kernel."""

import functools
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import helion
import torch

from kernelopt.engine.core import codec, helion_protocol
from kernelopt.engine.core.helion_protocol import Config, Generated, Ranked, Suggestions
from kernelopt.engine.core.measurements import Screening
from kernelopt.engine.gates import correctness
from kernelopt.engine.worker.errors import describe
from kernelopt.engine.worker.handwritten import screen
from kernelopt.engine.worker.handwritten.helion import generated
from kernelopt.engine.worker.handwritten.helion.calls import Replayed
from kernelopt.engine.worker.handwritten.helion.space import Space
from kernelopt.engine.worker.handwritten.replay import CallReplay
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.system import device

PAIRS = 9
# A config that is not this near the leader is timed alone, and only a few times.
CLOSE = 1.06
HEAD_START_CYCLES = 1_000_000  # about 0.5 ms: the host has to share its cores with the compiler


def answer(bench: CallReplay, question: dict[str, Any]) -> dict[str, Any]:
    kernel = _Bound(bench)
    reply: object
    match codec.decode(helion_protocol.QUESTIONS[question["name"]], question["body"]):
        case helion_protocol.Suggest() as asked:
            space = Space(kernel.bound, kernel.args)
            reply = Suggestions(
                tuple(map(kernel.generate, map(space.shortened, space.suggest(asked))))
            )
        case helion_protocol.Generate(config):
            reply = kernel.generate(config)
        case helion_protocol.Try(config, leader):
            reply = kernel.screen(config, leader)
    return cast(dict[str, Any], codec.encode(reply))


class _Bound:
    """The baseline, as Helion has traced it for the recorded arguments."""

    def __init__(self, bench: CallReplay) -> None:
        self._bench, self._baseline = bench, cast(Replayed, bench.arms["baseline"])
        args, kwargs = bench.arguments()
        self.bound, self.args = self._baseline.bind(*args, **kwargs)

    def generate(self, config: Config) -> Generated:
        try:
            host = self._host(config)
            source = Path(self.bound.get_cached_path(helion.Config(**config))).read_text()
            return Generated(config, generated.jobs(host, source, self.args))
        except Exception as error:
            if not device.is_usable():
                raise
            print(f"{config} gives no code: {error!r}")
            return Generated(config, (), describe(error))

    def screen(self, config: Config, leader: Ranked) -> Screening:
        host = self._host(config)
        self._bench.arms["candidate"] = lambda *args, **kwargs: host(
            *self._baseline.positional(*args, **kwargs)
        )
        screening = screen.compare_arms(self._bench)
        if correctness.screen(screening) or not leader.ms:
            return screening
        return replace(
            screening, time_ms=self._time_beside(host, self._host(leader.config), leader.ms)
        )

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
        self._bench.draw(draw.RECORDED, 0)
        device.flush_l2()
        torch.cuda._sleep(HEAD_START_CYCLES)
        return device.gpu_ms(functools.partial(host, *self.args))
