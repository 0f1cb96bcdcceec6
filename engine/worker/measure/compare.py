"""Measures how far a candidate's output is from the baseline's and from float64, in chunks."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kernelopt.engine.core.measurements import Bias, Comparison, Element, Errors
from kernelopt.engine.gates import tolerances
from kernelopt.engine.worker.system.memory import bits, in_memory_order, memory_order
from kernelopt.engine.worker.system.tensors import dtype_name

CHUNK = 1 << 24
SAMPLE_SIZE = 1 << 16
_MOMENTS = ("b", "c", "b²", "c²", "row²")


def sample(tensor: Tensor) -> Tensor:
    """Return a sample of the elements, from the same places for every tensor of that size."""
    count = tensor.numel()
    if count <= SAMPLE_SIZE:
        return tensor.detach().reshape(-1).double()
    generator = torch.Generator(tensor.device).manual_seed(0)
    places = torch.randint(count, (SAMPLE_SIZE,), generator=generator, device=tensor.device)
    places[0], places[-1] = 0, count - 1
    return tensor.detach().take(places).double()


def rms(values: Tensor) -> float:
    """Return the root mean square of the finite values."""
    finite = values[values.isfinite()]
    return float(finite.square().mean().sqrt()) if len(finite) else 0.0


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Return the relative rms error, over the places where `expected` is finite."""
    places = expected.isfinite()
    if not bool(found[places].isfinite().all()):
        return math.inf
    return rms(found[places] - expected[places]) / (rms(expected) or 1.0)


def chunks(tensor: Tensor) -> tuple[Tensor, ...]:
    return torch.split(in_memory_order(tensor).reshape(-1), 16 * CHUNK)


def identical(left: Tensor, right: Tensor) -> bool:
    pairs = zip(chunks(bits(left)), chunks(bits(right)), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def compare(
    name: str,
    baseline: Tensor,
    candidate: Tensor,
    reference: Tensor | None,
    slack: float,
    allowance: float = 0.0,
    movement: Tensor | None = None,
) -> Comparison:
    """Compare one output. Without a reference, or for integers, only equality will do.

    `movement` is how far rounding is known to move each element, whatever the baseline's luck.
    """
    dtype = dtype_name(baseline.dtype)
    rows = _Rows(baseline, candidate, reference)
    totals, moved = None, None if movement is None else rows.flatten(movement)
    if reference is not None and dtype in tolerances.FLOORS:
        totals = _Totals(tolerances.floor(dtype, slack), allowance, baseline.dtype)
    comparison = Comparison(name, dtype, baseline.numel())
    for start, b, c, r in rows:
        if totals and r is not None:
            b = mend_nans(b, c, r)
        wrong = find_non_finite_mismatches(b, c) if totals else _find_exact_mismatches(b, c, r)
        if count := int(wrong.sum()):
            first = comparison.first_mismatch or rows.element(start + int(wrong.byte().argmax()))
            mismatches = comparison.mismatches + count
            comparison = replace(comparison, mismatches=mismatches, first_mismatch=first)
        if totals and r is not None:
            totals.add(start, b, c, r, moved)
        elif r is not None and dtype.startswith(("int", "uint")):
            signed = (it.view(baseline.dtype) if it.itemsize == 1 else it for it in (b, c, r))
            comparison = _add_flips(comparison, *signed)
    return replace(comparison, errors=totals.errors(rows) if totals else None)


def _add_flips(so_far: Comparison, b: Tensor, c: Tensor, r: Tensor) -> Comparison:
    """Count where B's integers are not R's, and note how far each arm's are at most."""
    largest = [float((it.double() - r.double()).abs_().max()) for it in (b, c)]
    baseline, candidate = map(max, largest, so_far.largest_errors or largest)
    flips = so_far.flips + int((b != r).sum())
    return replace(so_far, flips=flips, largest_errors=(baseline, candidate))


def mend_nans(b: Tensor, c: Tensor, r: Tensor) -> Tensor:
    """Return the baseline's output with float64's, rounded, where the candidate lacks its NaN.

    A NaN that float64 lacks too comes from the baseline's own rounding or algorithm.
    """
    return torch.where(b.isnan() & ~c.isnan(), r.to(b.dtype), b)


def find_non_finite_mismatches(b: Tensor, c: Tensor) -> Tensor:
    return ~((b.isfinite() & c.isfinite()) | (b == c) | (b.isnan() & c.isnan()))


def _find_exact_mismatches(b: Tensor, c: Tensor, r: Tensor | None) -> Tensor:
    wrong = (b != c) & ~(b.isnan() & c.isnan())
    # Where rounding made the baseline pick another argmax, float64's pick is right too.
    return wrong if r is None else wrong & (c != r)


class _Rows:
    """This iterates over three tensors in chunks of rows, in the baseline's memory order."""

    def __init__(self, baseline: Tensor, candidate: Tensor, reference: Tensor | None) -> None:
        self._order = memory_order(baseline)
        self._shape = [baseline.shape[axis] for axis in self._order]
        self._baseline, self._candidate = self.flatten(baseline), self.flatten(candidate)
        self._reference = None if reference is None else self.flatten(reference)
        self._length = 1
        for size in reversed(self._shape):
            if self._length < tolerances.MIN_ROW_LENGTH:
                self._length *= size
        self._length = max(1, min(self._length, tolerances.MAX_ROW_LENGTH))

    def flatten(self, tensor: Tensor) -> Tensor:
        elements = tensor.detach().permute(self._order).reshape(-1)
        return elements.view(torch.uint8) if elements.itemsize == 1 else elements

    def __iter__(self) -> Iterator[tuple[int, Tensor, Tensor, Tensor | None]]:
        count, length = len(self._baseline), self._length
        whole, step = count // length * length, CHUNK // length * length
        spans = [(start, min(start + step, whole)) for start in range(0, whole, step)]
        if whole < count:  # a short last row would have too few errors to judge by
            spans.append((count - length, count))
        for start, end in spans:
            b, c = (t[start:end].view(-1, length) for t in (self._baseline, self._candidate))
            r = self._reference
            yield start, b, c, None if r is None else r[start:end].view(-1, length).to(b.device)

    def element(self, place: int) -> Element:
        index, rest = [0] * len(self._shape), place
        for axis, size in zip(reversed(self._order), reversed(self._shape), strict=True):
            rest, index[axis] = divmod(rest, size)
        reference = None if self._reference is None else float(self._reference[place])
        values = float(self._baseline[place]), float(self._candidate[place])
        return Element(tuple(index), *values, reference)


class _Totals:
    def __init__(self, floor: float, allowance: float, dtype: torch.dtype) -> None:
        self._floor, self._allowance = floor, allowance
        self._subnormal = torch.finfo(dtype).tiny * torch.finfo(dtype).eps
        self._sums: dict[str, float] = defaultdict(float)
        self._worst = (-1.0, 0, 0.0)  # how far past its bound, where, and that bound
        # These are B's and C's largest errors: as they are, and then as a share of their row's rms.
        self._largest = [0.0] * 4
        # For each kind of bias, these are B's and C's errors, summed over each column.
        self._columns: dict[str, Tensor] = {}

    def add(self, start: int, b: Tensor, c: Tensor, r: Tensor, movement: Tensor | None) -> None:
        skipped = ~(b.isfinite() & c.isfinite() & r.isfinite())
        r = r.double().masked_fill(skipped, 0)
        b_error, c_error = (b - r).masked_fill_(skipped, 0), (c - r).masked_fill_(skipped, 0)
        counts = skipped.shape[1] - skipped.sum(1, keepdim=True)
        sums = {
            "count": counts.sum(),
            "|r|": torch.linalg.vector_norm(r, 1),
            "r²": r.norm() ** 2,
            **self._add_moments("offset", b_error, c_error),
            **self._add_moments("gain", b_error * r, c_error * r),
        }
        row_rms = (
            torch.linalg.vector_norm(r, dim=1, keepdim=True) / counts.clamp(min=1).double().sqrt()
        )
        b_rows, c_rows = (it.abs_().amax(1, keepdim=True) for it in (b_error, c_error))
        shares = (it / (row_rms + self._subnormal) for it in (b_rows, c_rows))
        largest = [it.max() for it in (b_rows, c_rows, *shares)]
        bounds = self._bounds(r, row_rms, b_rows, sums)
        if movement is not None:
            moved = movement[start : start + r.numel()].view_as(r)
            torch.maximum(bounds, tolerances.ELEMENT_FACTOR * moved, out=bounds)
        excess, place = c_error.div_(bounds).view(-1).max(0)
        figures = [*sums.values(), *largest, excess, place, bounds.take(place)]
        *values, past, at, bound = torch.stack([figure.double() for figure in figures]).tolist()
        for name, value in (*zip(sums, values, strict=False), ("rows", len(r))):
            self._sums[name] += value
        self._largest = [*map(max, self._largest, values[len(sums) :])]
        self._worst = max(self._worst, (past, start + int(at), bound))

    def _add_moments(self, kind: str, b: Tensor, c: Tensor) -> dict[str, Tensor]:
        """Add to the columns' sums, and return the chunk's other moments."""
        columns, rows = torch.stack([b.sum(0), c.sum(0)]), c.sum(1)
        self._columns[kind] = columns + self._columns.get(kind, 0.0)
        values = (columns[0].sum(), rows.sum(), *(it.norm() ** 2 for it in (b, c, rows)))
        return {f"{kind} {name}": value for name, value in zip(_MOMENTS, values, strict=True)}

    def _bounds(
        self, r: Tensor, row_rms: Tensor, b_rows: Tensor, sums: dict[str, Tensor]
    ) -> Tensor:
        typical_error = (sums["offset b²"] / sums["r²"]).sqrt().nan_to_num(0, 0)
        row_error = torch.maximum(b_rows, tolerances.LUCKY_ROW_FACTOR * typical_error * row_rms)
        # A row that is small by cancellation still carries the fp32 rounding of its operands.
        whole_rms = (sums["r²"] / sums["count"].clamp(min=1)).sqrt()
        row_error.clamp_(min=typical_error.clamp(max=tolerances.FLOORS["float32"]) * whole_rms)
        factor = tolerances.ELEMENT_FACTOR
        row_bound = factor * (row_error + self._floor * row_rms) + self._subnormal
        row_bound += self._allowance
        return torch.add(row_bound, r.abs(), alpha=factor * self._floor)

    def errors(self, rows: _Rows) -> Errors | None:
        sums, count = self._sums, self._sums["count"]
        if not count:
            return None
        b, c, b_share, c_share = self._largest
        return Errors(
            reference_rms=math.sqrt(sums["r²"] / count),
            reference_mean_abs=sums["|r|"] / count,
            baseline_rms=math.sqrt(sums["offset b²"] / count),
            candidate_rms=math.sqrt(sums["offset c²"] / count),
            baseline_max=b,
            offset=self._bias("offset", count),
            gain=self._bias("gain", sums["r²"] or math.inf),
            worst=rows.element(self._worst[1]),
            worst_bound=self._worst[2],
            allowance=self._allowance,
            largest_ratio=max(c / b, c_share / b_share) if b_share else None,
        )

    def _bias(self, kind: str, scale: float) -> Bias:
        b, c, b_squares, squares, row_squares = (self._sums[f"{kind} {it}"] for it in _MOMENTS)
        # Errors within a row are often shared, so the rows' spread counts where it is larger.
        spread = max(squares, row_squares - c * c / self._sums["rows"])
        # So does the columns', but only as far as the baseline's errors are shared in that way too.
        columns = self._columns[kind]
        b_columns, c_columns = (columns - columns.mean(1, keepdim=True)).norm(dim=1).tolist()
        shared = math.sqrt(max(0.0, b_columns**2 - b_squares))  # beyond independent errors' spread
        error = max(math.sqrt(spread), min(c_columns, tolerances.RMS_FACTOR * shared))
        return Bias(b / scale, c / scale, error / scale)
