"""Searches a Helion kernel's configs. One batch compiles while the one before it is timed."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from kernelopt.engine.backends.handwritten.helion import pins
from kernelopt.engine.backends.handwritten.study import KernelStudy
from kernelopt.engine.core import codec
from kernelopt.engine.core.helion_protocol import (
    Config,
    Details,
    Generate,
    Generated,
    Question,
    Ranked,
    Suggest,
    Suggestions,
    Try,
)
from kernelopt.engine.core.measurements import Binary, Screening
from kernelopt.engine.core.recording import Case, Edit
from kernelopt.engine.store.tuning_cache import CacheKey

Answer = TypeVar("Answer")

NAME = "configs"
BATCH = 20
FEWEST_BATCHES = 4
MOST_BATCHES = 30
# The search goes on for as long as its last PATIENCE batches gained this much together.
LEAST_GAIN = 1.01
PATIENCE = 2


def details_of(case: Case) -> Details:
    return codec.decode(Details, case.launch.details)


def ask(
    study: KernelStudy, question: Question, answer: type[Answer], timeout_s: float | None = None
) -> Answer:
    message = {"name": type(question).__name__, "body": codec.encode(question)}
    return codec.decode(answer, study.ask(message, timeout_s))


def propose(study: KernelStudy) -> Iterator[Sequence[Edit]]:
    """Its batches are empty: it screens each config itself, which spares Helion a new trace."""
    details = details_of(study.case)
    if details.tuning_s:
        study.note(
            f"it spent {details.tuning_s:.1f} s tuning itself at its first call as {study.case}, "
            "which a pinned config saves at start-up"
        )
    if not pins.can_pin(study.source, study.case.call.function):
        study.note("a config can be pinned only where one `def` or assignment makes the kernel")
        return
    topic = CacheKey("helion", details.family, study.environment.gpu)
    retired = (each.guard for each in study.desk.retired if each.guard.is_at(study.case))
    seeds: list[object] = [guard.config for guard in retired if guard.config]
    seeds += [each.payload for each in study.memory.get(topic).winners]
    search = _Search(study, details.config, [seed for seed in seeds if isinstance(seed, dict)])
    original = ask(study, Generate(details.config), Generated).jobs
    with ThreadPoolExecutor(1) as compiler:
        before = compiler.submit(study.desk.pool.compile, original, study.environment)
        batch = search.suggest()
        building = compiler.submit(search.build, batch)
        while batch:
            following = search.suggest()
            built, building = building.result(), compiler.submit(search.build, following)
            search.screen(batch, built, before.result())
            batch = following
    yield ()


def describe(config: Config) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in sorted(config.items()))


class _Search:
    def __init__(self, study: KernelStudy, original: Config, seeds: Sequence[Config]) -> None:
        self._study, self._seeds = study, tuple(seeds)
        self._ranked = [Ranked(original, study.baseline_ms)]
        self._taken = [original]
        self._code: set[str] = set()
        self._batches = 0
        self._best_ms = [study.baseline_ms or 0.0]  # after each batch

    def suggest(self) -> list[Generated]:
        if not self._is_worth_more():
            return []
        self._batches += 1
        # Without a GPU nothing can be ranked, so one config stands for them all.
        count = BATCH if self._study.has_gpu else 1
        question = Suggest(count, self._seeds, tuple(self._ranked), tuple(self._taken))
        batch = []
        for each in ask(self._study, question, Suggestions).configs:
            self._taken.append(each.config)
            # Many settings make no difference to a given kernel.
            if each.jobs and (code := codec.digest(each.jobs)) not in self._code:
                self._code.add(code)
                batch.append(each)
        return batch

    def build(self, batch: Sequence[Generated]) -> list[list[Binary]]:
        built = iter(self._study.compile([job for each in batch for job in each.jobs]))
        return [[next(built) for _ in each.jobs] for each in batch]

    def screen(
        self,
        batch: Sequence[Generated],
        built: Sequence[Sequence[Binary]],
        before: Sequence[Binary],
    ) -> None:
        study = self._study
        for each, binaries in zip(batch, built, strict=True):
            if study.time_left_s() <= 0:
                break
            edit = Edit(NAME, describe(each.config), each.config)
            run = partial(ask, study, Try(each.config, self._leader), Screening)
            trial = study.screen_built(edit, binaries, before, run)
            self._ranked.append(Ranked(each.config, None if trial.verdict else trial.time_ms))
        self._best_ms.append(self._leader.ms or 0.0)

    @property
    def _leader(self) -> Ranked:
        timed = (each for each in self._ranked if each.ms)
        return min(timed, key=lambda each: each.ms or 0.0, default=self._ranked[0])

    def _is_worth_more(self) -> bool:
        if not self._study.has_gpu:
            return not self._batches
        if self._study.time_left_s() <= 0 or self._batches >= MOST_BATCHES:
            return False
        recent = self._best_ms[-1 - PATIENCE :]
        return self._batches < FEWEST_BATCHES or recent[0] > LEAST_GAIN * recent[-1]
