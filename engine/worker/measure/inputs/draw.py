"""Draws the inputs that gates 2 and 3 run on. A draw depends on its seed alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelopt.engine.worker.measure.inputs import degenerate, gradients, integers
from kernelopt.engine.worker.measure.inputs.storage import Input

MAX_PLANTED = 16
NUDGE = 2.0**-6  # two to four steps of bf16
RAMP_CHUNK = 1 << 26


@dataclass(frozen=True)
class Distribution:
    """A distribution is one named way to fill the inputs, such as "large" or "NaN"."""

    name: str
    draw: Callable[[Input, torch.Generator], object] | None  # None: as recorded
    # Subtracting a mean that is 64 deviations large loses bits in any order of summation.
    slack: float = 1.0
    largest_only: bool = False  # much smaller inputs, such as a norm's weights, are just signed
    upstream: tuple[gradients.Layout, ...] = ("dense",)  # the outputs' gradients take these in turn
    # This changes some rows after the draw.
    degenerate: Callable[[Input, int, bool], None] | None = None
    saturates: bool = False  # a softmax of the subject's, whose gradient is then mostly rounding

    @property
    def has_special_values(self) -> bool:
        return self is TIED or self.degenerate is not None


def _normal(mean: float, deviation: float) -> Callable[[Input, torch.Generator], object]:
    return lambda it, generator: it.values.normal_(mean, deviation, generator=generator)


def _uniform(low: float, high: float) -> Callable[[Input, torch.Generator], object]:
    return lambda it, generator: it.values.uniform_(low, high, generator=generator)


def _jitter(it: Input, generator: torch.Generator) -> None:
    """Keep signs, zeros and magnitudes, so that variances and masks stay valid."""
    it.values.log_normal_(0.0, 0.25, generator=generator).mul_(it.recorded)


def _nudge(it: Input, generator: torch.Generator) -> None:
    """Change how each value rounds, and little else. None grows, or stops being whole."""
    it.values.copy_(it.recorded)
    if it.is_drawn:
        factors = torch.empty_like(it.values).uniform_(1 - NUDGE, 1, generator=generator)
        it.values.mul_(factors.masked_fill_(it.recorded.frac() == 0, 1))


def _rows(it: Input, generator: torch.Generator) -> Tensor:
    values = it.values.normal_(generator=generator)
    return values[: len(values) // it.row_length * it.row_length].view(-1, it.row_length)


def _row_offsets(it: Input, generator: torch.Generator) -> None:
    rows = _rows(it, generator)
    rows.add_(rows.new_empty(len(rows), 1).uniform_(-64, 64, generator=generator))


def _ramps(it: Input, generator: torch.Generator) -> None:
    """Give every span its maximum at one end, where an off-by-one error gains or loses it."""
    line = torch.linspace(-1, 1, it.row_length, device=generator.device)
    for rows in _rows(it, generator).split(max(1, RAMP_CHUNK // it.row_length)):
        slopes, heights = torch.rand(2, len(rows), 1, generator=generator, device=line.device)
        slopes = 6 * slopes - 3
        slopes += slopes.sign()  # a flat row would be all cancellation
        # Rounded last, so that in 16 bits each row has its steps in other places.
        rows.copy_((slopes * line - heights).exp_())


def _ties(it: Input, generator: torch.Generator) -> None:
    """Lean to one side, or a long row's mean would tie with its zeros, up to rounding."""
    it.values.uniform_(-2.2, 2.5, generator=generator).round_()


def _plant(it: Input, generator: torch.Generator, value: float) -> None:
    count = min(MAX_PLANTED, 1 + len(it.values) // (8 * it.row_length))
    places = torch.randint(len(it.values), (count,), generator=generator, device=generator.device)
    it.values[places] = value


def _nan(it: Input, generator: torch.Generator) -> None:
    it.values.normal_(generator=generator)
    _plant(it, generator, float("nan"))


def _infinities(it: Input, generator: torch.Generator) -> None:
    it.values.normal_(generator=generator)
    it.values[: it.row_length // 2] = -float("inf")  # as under an attention mask
    _plant(it, generator, -float("inf"))
    _plant(it, generator, float("inf"))


# Such gradients often cancel, so only the degenerate sets, which allow for that, have them.
_EXPANDED: tuple[gradients.Layout, ...] = ("expanded", "expanded rows")

RECORDED = Distribution("recorded", None)
NUDGED = Distribution("nudged", _nudge)  # for the recorded set's further seeds
JITTERED = Distribution("jittered", _jitter, upstream=("transposed", "dense"))
SIGNED = Distribution("signed", _normal(0, 1))
TIED = Distribution("tied", _ties)
ORDINARY = (RECORDED, JITTERED, SIGNED)
WHOLE_MODEL = (
    *ORDINARY,
    Distribution("padded", _normal(0, 1), upstream=_EXPANDED, degenerate=degenerate.padded_rows),
)
HARD = (
    *ORDINARY,
    Distribution("positive", _uniform(0.05, 1), upstream=("sliced", "transposed")),
    Distribution("negative", _uniform(-2, -0.05), upstream=("dense", "sliced")),
    Distribution("large", _normal(0, 100)),
    Distribution("tiny", _normal(0, 1e-3)),
    Distribution("tiny-data", _normal(0, 1e-3), largest_only=True),
    Distribution("far-negative", _normal(-200, 4), slack=16),
    Distribution("ramped", _ramps),
    Distribution("large-mean", _normal(64, 1), slack=16),
    Distribution("row-offset", _row_offsets, slack=16),
    TIED,
    Distribution("NaN", _nan),
    Distribution("infinite", _infinities),
    Distribution("zero-row", _normal(0, 1), degenerate=degenerate.zero_rows),
    Distribution(
        "constant-row", _normal(0, 1), upstream=_EXPANDED, degenerate=degenerate.constant_rows
    ),
    Distribution(
        "masked-row", _normal(0, 1), upstream=_EXPANDED[::-1], degenerate=degenerate.masked_row
    ),
    # The infinite set has a masked span too, but a +inf in that row would hide what it shows.
    Distribution("left-masked", _normal(0, 1), degenerate=degenerate.left_masked_rows),
)


def draw(inputs: Sequence[Input], distribution: Distribution, seed: int) -> None:
    """Fill `inputs` in place from the distribution, keeping indices, masks and weights valid."""
    if not inputs:
        return
    generator = torch.Generator(inputs[0].values.device).manual_seed(seed)
    largest = max(len(it.values) for it in inputs)
    arguments = [it for it in inputs if it.is_argument and it.shaped().numel()]
    for it in inputs:
        if distribution.draw is None or it.role == "fixed" or integers.is_tied(it, arguments):
            it.values.copy_(it.recorded)
        elif distribution is NUDGED:
            _nudge(it, generator)
        elif it.is_sorted:
            integers.vary_offsets(it, generator, empties_one=distribution.degenerate is not None)
        elif distribution.degenerate and it.role == "input" and it.mask_values:
            integers.draw_mask(it, it.mask_values, generator)
        elif not it.is_drawn:
            _vary_exact(it, distribution, generator)
        elif it.role == "weight":
            _perturb(it, generator)
            if distribution.degenerate:
                degenerate.keep_zero_rows(it)
        elif it.role == "variance":
            _jitter(it, generator)
        elif distribution.largest_only and 2 * len(it.values) < largest:
            it.values.normal_(generator=generator)
        else:
            distribution.draw(it, generator)
    largest_argument = max((len(it.values) for it in arguments if it.is_drawn), default=0)
    for it in arguments:
        if it.special_values and distribution.has_special_values:
            integers.plant(it, sorted(it.special_values), generator)
        is_plain = it.is_drawn or it.is_integer or it.mask_values
        if distribution.degenerate and is_plain and it.may_be_degenerate:
            distribution.degenerate(it, seed, len(it.values) == largest_argument)


def _perturb(it: Input, generator: torch.Generator) -> None:
    """Keep the weights' scale, yet leave no ones or zeros to hide a dropped term."""
    scale = it.recorded.float().square().mean().sqrt()
    noise = torch.empty_like(it.values).normal_(generator=generator)
    it.values.normal_(0.85, 0.45, generator=generator).mul_(it.recorded)
    it.values.add_(noise.mul_(torch.where(scale > 0, 0.25 * scale, 0.1)))


def _vary_exact(it: Input, distribution: Distribution, generator: torch.Generator) -> None:
    """Vary masks and integers, since example masks are often blank and tokens lack padding."""
    it.values.copy_(it.recorded)
    if it.role == "input" and it.values.dtype == torch.bool and distribution is not JITTERED:
        it.values.bernoulli_(0.5, generator=generator)
    elif it.role == "input" and distribution is TIED and not it.values.is_floating_point():
        is_kept = torch.empty_like(it.values, dtype=torch.bool).bernoulli_(generator=generator)
        it.values.mul_(is_kept)
    else:
        _rotate(it, generator)


def _rotate(it: Input, generator: torch.Generator) -> None:
    """Rotate along the first axis, which keeps every column of indices in its range."""
    shaped = it.shaped()
    axis = next((axis for axis, size in enumerate(shaped.shape) if size > 1), None)
    if it.role == "input" and axis is not None and 0 not in shaped.stride():
        shift = torch.randint(shaped.shape[axis], (), generator=generator, device=generator.device)
        shaped.copy_(shaped.roll(int(shift), axis))
