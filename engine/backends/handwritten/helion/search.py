"""Searches a Helion kernel's configs. One batch compiles while the one before it is timed."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from kernelopt.engine.backends.handwritten.helion import pins
from kernelopt.engine.backends.handwritten.site import CaseTuner
from kernelopt.engine.core import codec
from kernelopt.engine.core.helion_protocol import Config, Details, Generated, Ranked, Suggest, Try
from kernelopt.engine.core.measurements import Binary
from kernelopt.engine.core.recording import Case, Edit
from kernelopt.engine.search import warm_start

NAME = "configs"
BATCH = 20
MIN_BATCHES = 4
MAX_BATCHES = 30
# The search goes on for as long as its last PATIENCE batches gained this much together.
MIN_GAIN = 1.01
PATIENCE = 2


def details_of(case: Case) -> Details:
    return codec.decode(Details, case.launch.details)


def propose(tuner: CaseTuner) -> Iterator[Sequence[Edit]]:
    """Screen each config here, which spares Helion a new trace, and yield only an empty batch."""
    site, context = tuner.site, tuner.context
    context.clock.say(f"searching {site.name}")
    retired = (each.guard for each in site.retired if each.guard.is_at(site.case))
    seeds = [guard.config for guard in retired if guard.config]
    seeds += [edit.settings for _, edit in warm_start.load(tuner)]
    search = _Search(tuner, details_of(site.case).config, seeds)
    if not pins.can_pin(site.source, site.case.call.function):
        return
    original = site.compile_jobs(site.baseline)
    with ThreadPoolExecutor(1) as compiler:
        before = compiler.submit(context.pool.compile, original, context.environment)
        batch = search.suggest()
        building = compiler.submit(search.build, batch)
        while batch:
            following = search.suggest()
            built, building = building.result(), compiler.submit(search.build, following)
            search.screen(batch, built, before.result())
            batch = following
    yield ()


class _Search:
    def __init__(self, tuner: CaseTuner, original: Config, seeds: Sequence[Config]) -> None:
        self._tuner, self._seeds = tuner, tuple(seeds)
        self._replay = tuner.site.replay(tuner.site.baseline)
        self._ranked = [Ranked(original, tuner.evaluator.baseline_ms(tuner.site))]
        self._taken = [original]
        self._code: set[str] = set()
        self._batches = 0
        self._best_ms = [tuner.baseline_ms()]  # after each batch

    def suggest(self) -> list[Generated]:
        if not self._is_worth_more():
            return []
        self._batches += 1
        # Without a GPU nothing can be ranked, so one config stands for them all.
        count = BATCH if self._tuner.has_gpu else 1
        request = Suggest(self._replay, count, self._seeds, tuple(self._ranked), tuple(self._taken))
        batch = []
        for each in self._tuner.context.pool.runner.ask(request):
            self._taken.append(each.config)
            # Many settings make no difference to a given kernel.
            if each.jobs and (code := codec.digest(each.jobs)) not in self._code:
                self._code.add(code)
                batch.append(each)
        return batch

    def build(self, batch: Sequence[Generated]) -> list[list[Binary]]:
        groups = [each.jobs for each in batch]
        return self._tuner.evaluator.compile(groups, self._tuner.time_left_s())

    def screen(
        self, batch: Sequence[Generated], built: list[list[Binary]], before: Sequence[Binary]
    ) -> None:
        tuner = self._tuner
        for each, binaries in zip(batch, built, strict=True):
            if tuner.time_left_s() <= 0:
                break
            words = (f"{key}={value!r}" for key, value in sorted(each.config.items()))
            edit = Edit(NAME, ", ".join(words), each.config)
            request = Try(self._replay, each.config, self._leader)
            trial = tuner.evaluator.screen_compiled(tuner.site, edit, binaries, before, request)
            tuner.trials[edit.id] = (edit, trial)
            self._ranked.append(Ranked(each.config, None if trial.verdict else trial.time_ms))
        self._best_ms.append(self._leader.ms or 0.0)

    @property
    def _leader(self) -> Ranked:
        timed = (each for each in self._ranked if each.ms)
        return min(timed, key=lambda each: each.ms or 0.0, default=self._ranked[0])

    def _is_worth_more(self) -> bool:
        if not self._tuner.has_gpu:
            return not self._batches
        if self._tuner.time_left_s() <= 0 or self._batches >= MAX_BATCHES:
            return False
        recent = self._best_ms[-1 - PATIENCE :]
        return self._batches < MIN_BATCHES or recent[0] > MIN_GAIN * recent[-1]
