"""Suggests configs to try: likely ones first, and then those that Helion's own tuner picks."""

import copy
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import helion
from helion.autotuner import LFBOPatternSearch, PatternSearch
from helion.autotuner.benchmark_provider import BenchmarkResult
from helion.autotuner.config_fragment import BaseIntegerFragment, ListOf

from kernelopt.engine.core import codec
from kernelopt.engine.core.helion_protocol import Config, Ranked, Suggest
from kernelopt.engine.core.logs import ignoring

Flat = list[Any]  # Helion's own form of a config: one value for each thing that can be tuned

LEADERS = 3
RANDOM_NEIGHBOURS = 40  # of each leader
CROSSINGS = 24
# Larger tiles spill registers, and take many seconds to compile.
MAX_ELEMENTS = 1 << 15
MAX_PER_THREAD = 128
MIN_TILES = 32  # with fewer, most of a GPU stands idle
MAX_OPERAND_BYTES = 80 << 10  # of a matmul's one stage: shared memory has to hold three
# These suit tensor cores: block_m, block_n, block_k in bytes, warps and stages.
MATMUL_TILES = (
    (128, 256, 128, 8, 3),
    (128, 256, 128, 8, 4),
    (256, 128, 128, 8, 4),
    (128, 128, 128, 4, 3),
    (128, 128, 128, 8, 4),
    (128, 128, 256, 8, 3),
    (128, 64, 128, 4, 4),
    (64, 128, 128, 4, 4),
    (64, 64, 256, 4, 3),
    (32, 64, 256, 4, 4),
    (16, 64, 512, 4, 3),
)
# Helion reports a config that does not fit its space with any of these.
MISFIT = (helion.exc.InvalidConfig, AssertionError, KeyError, TypeError, ValueError)


class Space:
    def __init__(self, bound: Any, args: Sequence[object]) -> None:
        self._bound, self._args = bound, args
        self._spec = bound.config_spec
        self._forms = self._tuner().config_gen
        self._default = self._forms.default_flat()

    def suggest(self, question: Suggest) -> list[Config]:
        count, ranked = question.count, question.ranked
        seen = {codec.digest(self._config(self._flat(each)) or each) for each in question.taken}
        random.seed(len(seen))  # Helion draws from the global generator

        def new(flats: Iterable[Flat | None]) -> Iterator[Config]:
            for config in filter(None, map(self._config, flats)):
                if codec.digest(config) not in seen:
                    seen.add(codec.digest(config))
                    yield config

        timed = sorted((each for each in ranked if each.ms), key=lambda each: each.ms or 0.0)
        leaders = [*filter(None, (self._flat(each.config) for each in timed[: 2 * LEADERS]))]
        if len(leaders) > LEADERS:
            stepped = filter(self._fits, self._steps(leaders[0]))
            steps = [*itertools.islice(new(stepped), count // 2)]
            near = [*new(filter(self._fits, self._near(leaders)))]
            return steps + self._most_promising(near, ranked, count - len(steps))
        known = [*map(self._flat, question.seeds), self._default]
        known += [flat for flat, _ in self._forms.seed_flat_config_pairs()]
        likely = self._matmul_tiles() if self._spec.matmul_facts else self._row_tiles(8 * count)
        others = filter(self._fits, itertools.chain(likely, self._near([*leaders, self._default])))
        return [*itertools.islice(new(itertools.chain(known, others)), count)]

    def _tuner(self) -> Any:
        return LFBOPatternSearch(self._bound, self._args, num_neighbors=RANDOM_NEIGHBOURS)

    def _most_promising(
        self, configs: list[Config], ranked: Sequence[Ranked], count: int
    ) -> list[Config]:
        """Let Helion's tuner choose, having learned from our times. It runs nothing itself."""
        tuner = self._tuner()
        times = ((helion.Config(**each.config), each.ms or math.inf) for each in ranked)
        tuner.seed_training_data([BenchmarkResult(it, print, ms, "ok", None) for it, ms in times])
        tuner._fit_surrogate()
        flats = filter(None, map(self._flat, configs))
        members = filter(None, map(tuner.make_unbenchmarked, flats))
        return [dict(member.config) for member in tuner._surrogate_select([*members], count)]

    def _steps(self, leader: Flat) -> Iterator[Flat]:
        """Yield the leader with one thing changed: its tile and warps first, then the rest."""
        tile = [*self._forms.block_size_indices, self._forms.num_warps_index]
        moves = []
        for index, fragment in enumerate(self._forms.flat_spec):
            if isinstance(fragment, ListOf):  # one choice for all loads or stores at once
                choices = getattr(fragment.inner, "choices", ())
                values = [[each] * fragment.length for each in choices]
            else:
                values = fragment.pattern_neighbors(leader[index], 1 if index in tile else 2)
            random.shuffle(values)
            for rank, value in enumerate(values):
                moves.append((-1 if index in tile else rank + random.random(), index, value))
        for _, index, value in sorted(moves, key=lambda move: move[0]):
            yield _with(leader, {index: value})

    def _near(self, leaders: Sequence[Flat]) -> Iterator[Flat]:
        tuner, best = self._tuner(), self._config(leaders[0]) or {}
        for programs in (1, 2, 4, 8, 16):  # for each multiprocessor: it takes both to gain
            persistent = {"pid_type": "persistent_interleaved", "num_sm_multiplier": programs}
            yield from filter(None, [self._flat(best | persistent)])
        yield from PatternSearch._generate_neighbors(tuner, leaders[0])
        for _ in range(CROSSINGS):
            pairs = zip(leaders[0], random.choice(leaders), strict=True)
            yield [random.choice(pair) for pair in pairs]
        for leader in leaders[:LEADERS]:
            yield from tuner._generate_neighbors(leader)

    def _row_tiles(self, count: int) -> Iterator[Flat]:
        """Yield tiles in which each thread gets a few vectors, mostly along the last axis."""
        for _ in range(count):
            warps = random.choice((2, 4, 4, 8, 8, 16, 32))
            left = 32 * warps * random.choice((8, 16, 32, 64))
            axes = self._forms.block_size_indices[:: 1 if random.random() < 0.1 else -1]
            values = {self._forms.num_warps_index: warps}
            for axis in axes:
                share = 1 if axis == axes[-1] else random.choice((1, 1, 1, 1, 2, 4, 16))
                values[axis] = self._forms.flat_spec[axis].clamp(left // share)
                left //= values[axis]
            yield _with(self._default, values)

    def _matmul_tiles(self) -> Iterator[Flat]:
        fact, default = self._spec.matmul_facts[0], self._spec.default_config()
        grouped = {"l2_groupings": [8 for _ in default.l2_groupings]}
        described = {**grouped, "indexing": "tensor_descriptor"}
        persistent = {
            **described,
            "pid_type": "persistent_interleaved",
            "range_flattens": [index == 0 or None for index in range(len(default.range_flattens))],
        }
        for block_m, block_n, k_bytes, warps, stages in MATMUL_TILES:
            sizes = {fact.m_block_id: block_m, fact.n_block_id: block_n}
            sizes[fact.k_block_id] = k_bytes // fact.lhs_dtype.itemsize
            blocks = zip(self._spec.block_sizes, default.block_sizes, strict=True)
            tile = [sizes.get(block.block_id, size) for block, size in blocks]
            launch = {"block_sizes": tile, "num_warps": warps, "num_stages": stages}
            for style in (grouped, described, persistent):
                yield from filter(None, [self._flat({**default, **style, **launch})])

    def _fits(self, flat: Any) -> bool:
        """Return whether its tile is of a sensible size. That of Helion's default always is."""
        threads = 32 * flat[self._forms.num_warps_index]
        limit = max(min(MAX_ELEMENTS, MAX_PER_THREAD * threads), self._elements(self._default))
        return (
            self._elements(flat) <= limit
            and self._operand_bytes(flat) <= MAX_OPERAND_BYTES
            and self._tiles(flat) >= min(MIN_TILES, self._tiles(self._default) / 16)
        )

    def _tiles(self, flat: Flat) -> int:
        blocks = zip(self._spec.block_sizes, flat, strict=False)
        grid = self._spec.grid_block_ids
        return math.prod(math.ceil(b.size_hint / size) for b, size in blocks if b.block_id in grid)

    def _elements(self, flat: Flat) -> int:
        """Count the elements in registers. A matmul's `block_k` lives in shared memory instead."""
        return int(self._forms.block_numel(flat)) // self._matmul_tile(flat)[2]

    def _operand_bytes(self, flat: Flat) -> int:
        block_m, block_n, block_k = self._matmul_tile(flat)
        width = max((fact.lhs_dtype.itemsize for fact in self._spec.matmul_facts), default=0)
        return (block_m + block_n) * block_k * width

    def _matmul_tile(self, flat: Flat) -> list[int]:
        blocks = zip(self._spec.block_sizes, flat, strict=False)
        sizes = {block.block_id: size for block, size in blocks}
        for fact in self._spec.matmul_facts:
            return [sizes.get(id, 1) for id in (fact.m_block_id, fact.n_block_id, fact.k_block_id)]
        return [1, 1, 1]

    def _flat(self, config: Config) -> Flat | None:
        with ignoring("a config outside the space", *MISFIT):
            whole = self._normalize(config)
            pairs = zip(self._forms.flat_spec, self._forms.flatten(whole), strict=True)
            flat = [f.clamp(v) if isinstance(f, BaseIntegerFragment) else v for f, v in pairs]
            self._forms.encode_config(flat)  # refuses a choice that this GPU does not have
            return flat
        return None

    def _normalize(self, config: Config) -> Any:
        self._spec.normalize(whole := helion.Config(**copy.deepcopy(config)))
        return whole

    def _config(self, flat: Flat | None) -> Config | None:
        with ignoring("a config outside the space", *MISFIT):
            return dict(self._forms.canonicalize_flat(flat)[1]) if flat else None
        return None

    def shorten(self, config: Config) -> Config:
        """Drop the settings that equal their defaults, so that a pin is short."""
        for key in sorted(config.keys() - {"block_sizes", "num_warps"}):
            shorter = {name: value for name, value in config.items() if name != key}
            with ignoring(f"dropping {key} from a config", *MISFIT):
                if dict(self._normalize(shorter)) == dict(self._normalize(config)):
                    config = shorter
        return config


def _with(flat: Flat, values: dict[int, Any]) -> Flat:
    return [values.get(index, value) for index, value in enumerate(flat)]
