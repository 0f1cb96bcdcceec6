"""Runs a baseline, a candidate and float64 on drawn inputs, and records how they differ."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

from kernelopt.engine.core.measurements import CaseEvidence, Comparison
from kernelopt.engine.gates import tolerances
from kernelopt.engine.worker.errors import NoFloat64Form, OutOfDomain, ViolationError
from kernelopt.engine.worker.measure import compare, near_ties, rng, sensitivity
from kernelopt.engine.worker.measure.inputs.draw import NUDGED, ORDINARY, RECORDED, Distribution
from kernelopt.engine.worker.measure.inputs.storage import Input, check_canaries
from kernelopt.engine.worker.system import device
from kernelopt.engine.worker.system.memory import checksum, finite_canaries
from kernelopt.engine.worker.system.tensors import describe_shapes, dtype_name

log = logging.getLogger(__name__)

POOLED_ELEMENTS = 512
MAX_POOLED_SEEDS = 8
BASELINE_REPEATS = 5
GRADIENTS = "output.gradient."

Arm = Literal["baseline", "candidate"]
Outputs = dict[str, Tensor]


class Subject(Protocol):
    """A subject is a region, a recorded call or a whole model, with a candidate for it."""

    inputs: Sequence[Input]
    reduction_length: int  # the number of terms in its longest sum

    def draw(self, distribution: Distribution, seed: int) -> None: ...

    def run(self, arm: Arm) -> Outputs:
        """Run one arm. Later runs leave its outputs alone. It may raise `ViolationError`."""

    def reference(self, mutated: Sequence[Input]) -> Outputs:
        """Return the outputs and the mutated inputs in float64, or raise `NoFloat64Form`."""


@runtime_checkable
class SharesRandomNumbers(Protocol):
    """This is a subject whose two arms draw the same random numbers from the same seed."""

    def rounding_errors(self, mutated: Sequence[Input]) -> Outputs:
        """Return how far a correct run is from float64, on these inputs with other randomness."""


@runtime_checkable
class SkipsBackward(Protocol):
    """This is a subject whose reference is much cheaper without its gradients."""

    def forward_reference(self, mutated: Sequence[Input]) -> Outputs: ...


@dataclass(frozen=True)
class _Run:
    outputs: Outputs
    layouts: dict[str, str]
    mutated: list[Input]
    has_drawn: bool


def examine(
    subject: Subject, distributions: Sequence[Distribution], seed: int, label: str = ""
) -> Iterator[CaseEvidence]:
    """Yield the evidence for each distribution, and stop at the first violation."""
    examiner, first_accepted = _Examiner(subject), None
    for index, distribution in enumerate(distributions):
        slack = distribution.slack * tolerances.summation_slack(subject.reduction_length)
        evidence = CaseEvidence(f"{distribution.name} inputs{label}", slack)
        evidence = replace(evidence, is_saturated=distribution.saturates)
        try:
            yield examiner.check(evidence, distribution, seed + index * MAX_POOLED_SEEDS)
            first_accepted = first_accepted or (evidence, distribution)
        except OutOfDomain:
            log.debug("skipped %s, which the baseline refuses", evidence.case)
        except ViolationError as raised:
            yield replace(evidence, violation=raised.violation)
            return
    if first_accepted:
        evidence, distribution = first_accepted
        try:
            examiner.check_bounds(distribution, seed)
        except ViolationError as raised:
            yield replace(evidence, violation=raised.violation)


class _Examiner:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._previous: Outputs = {}  # samples of the baseline's outputs on the case before
        self._ordinary_rms: dict[str, float] = {}  # of each, on the latest ordinary inputs
        self._is_random = self._has_wrong_element = False
        self._unordered: set[str] = set()  # outputs that the baseline was seen not to repeat
        self._drawn: tuple[Distribution, int]
        self._checksums: list[Tensor] = []
        self._is_dirty = True

    def check(self, evidence: CaseEvidence, distribution: Distribution, seed: int) -> CaseEvidence:
        comparisons: list[Comparison] = []
        pools: dict[str, list[tuple[Tensor, Tensor, Tensor | None]]] = defaultdict(list)
        repeat, repeats = 0, 1
        while repeat < repeats:
            varied = NUDGED if repeat and distribution is RECORDED else distribution
            self._drawn, self._is_dirty = (varied, seed + repeat), True
            try:
                baseline, candidate = self._run_both()
            except OutOfDomain:
                if varied is not NUDGED:
                    raise
                log.debug("the baseline refuses nudged inputs, so the pools end here")
                break
            same = all(compare.identical(baseline[name], candidate[name]) for name in baseline)
            reference = None
            try:
                if not same and self._is_random:
                    reference, baseline = baseline, self._add_rounding_errors(baseline)
                    evidence = replace(evidence, against_baseline=True)
                elif not same:  # later seeds only add to the pools, which may be just a loss
                    with_gradients = not repeat or any(name.startswith(GRADIENTS) for name in pools)
                    reference = self._reference(with_gradients=with_gradients)
            except NoFloat64Form as cause:
                if self._is_random:
                    return replace(evidence, unjudged=f"the model draws random numbers ({cause})")
                evidence = replace(evidence, no_float64=str(cause))
            for name, b in baseline.items():
                c = candidate[name]
                r = b if same else reference and reference.get(name)
                r = r if isinstance(r, Tensor) and r.shape == b.shape else None
                if 0 < b.numel() < tolerances.POOL_BELOW and not (same and repeats == 1):
                    pools[name].append((b, c, self._settle(name, b, c, r)))
                    wanted = max(2, math.ceil(POOLED_ELEMENTS / b.numel()))
                    repeats = max(repeats, min(MAX_POOLED_SEEDS, wanted))
                elif repeat == 0:
                    r = self._settle(name, b, c, r)
                    compared = self._compare(name, b, c, r, evidence.slack, is_pooled=False)
                    comparisons.append(compared)
            del baseline, candidate, reference
            repeat += 1
        for name, pool in pools.items():
            alike = [each for each in pool if each[0].shape == pool[0][0].shape]
            baselines, candidates, references = zip(*alike, strict=True)
            b, c, r = torch.stack(baselines), torch.stack(candidates), _stack(references)
            comparisons.append(self._compare(name, b, c, r, evidence.slack, is_pooled=True))
        return replace(evidence, comparisons=tuple(comparisons))

    def check_bounds(self, distribution: Distribution, seed: int) -> None:
        """Run the candidate once more, between canaries that show a stray copy too."""
        self._drawn, self._is_dirty = (distribution, seed), True
        with finite_canaries([it.fenced for it in self._subject.inputs if it.is_drawn]):
            self._run("candidate")

    def _settle(self, name: str, b: Tensor, c: Tensor, r: Tensor | None) -> Tensor | None:
        """Let rounding decide a near tie. After a wrong choice, the rest need no second look."""
        if r is None or r is b or b.is_floating_point() or self._has_wrong_element:
            return r
        if not isinstance(self._subject, near_ties.ShiftsInputs):
            return r
        settled = near_ties.settle(self._subject, name, b, c, r)
        self._has_wrong_element = settled is None
        return r if settled is None else settled

    def _settle_infinities(
        self, name: str, b: Tensor, c: Tensor, r: Tensor | None
    ) -> Tensor | None:
        if r is None or not b.is_floating_point() or self._has_wrong_element:
            return None
        if not isinstance(self._subject, near_ties.ShiftsInputs):
            return None
        # Without an infinite input the program itself chose the sign, and a tie has one answer.
        if not any(it.values.isinf().any() for it in self._subject.inputs if it.is_drawn):
            return None
        settled = near_ties.settle_infinities(self._subject, name, b, c, r)
        self._has_wrong_element = settled is None
        return settled

    def _allow_for_sensitivity(
        self,
        comparison: Comparison,
        measure: Callable[[Tensor], Comparison],
        r: Tensor,
        slack: float,
    ) -> Comparison:
        """Compare again with more shifts of the inputs, until no element is over its bound."""
        subject, errors = self._subject, comparison.errors
        if not errors or not errors.has_outlier or self._has_wrong_element:
            return comparison
        if not isinstance(subject, near_ties.ShiftsInputs):
            return comparison
        for movement in sensitivity.measure_movements(subject, comparison.output, r, errors, slack):
            comparison = measure(movement)
            if (errors := comparison.errors) and not errors.has_outlier:
                return comparison
        self._has_wrong_element = True
        return comparison

    def _compare(
        self, name: str, b: Tensor, c: Tensor, r: Tensor | None, slack: float, *, is_pooled: bool
    ) -> Comparison:
        distribution, dtype = self._drawn[0], dtype_name(b.dtype)
        if compare.identical(b, c):
            comparison = Comparison(name, dtype, b.numel())
        else:
            ordinary_rms = self._ordinary_rms.get(name, 0.0) if distribution.degenerate else 0.0
            allowance = tolerances.cancellation_share(dtype) * ordinary_rms
            measure = partial(compare.compare, name, b, c, r, slack, allowance)
            comparison = measure()
            is_open = comparison.mismatches and not is_pooled
            if is_open and (settled := self._settle_infinities(name, b, c, r)) is not None:
                measure = partial(compare.compare, name, b, settled, r, slack, allowance)
                comparison = measure()
            if r is not None and dtype == "float32" and not is_pooled:
                comparison = self._allow_for_sensitivity(comparison, measure, r, slack)
            if name.startswith(GRADIENTS) and comparison.errors and r is not None:
                largest = _largest_error(b, r), _largest_error(c, r)
                comparison = replace(comparison, largest_errors=largest)
        sample, previous = compare.sample(b), self._previous.get(name)
        self._previous[name] = sample
        variation = None
        if previous is not None:
            shared = min(len(sample), len(previous))
            variation = compare.rms(sample[:shared] - previous[:shared])
        magnitude = compare.rms(sample)
        if distribution in ORDINARY:
            self._ordinary_rms[name] = magnitude
        return replace(comparison, magnitude=magnitude, variation=variation)

    def _run_both(self) -> tuple[Outputs, Outputs]:
        baseline, candidate = self._run("baseline"), self._run("candidate")
        self._mutated = baseline.mutated
        for it in candidate.mutated:
            if it not in baseline.mutated:
                detail = f"it changes {it.name}, which the baseline only reads"
                raise ViolationError("mutation", detail)
        for it in baseline.mutated:
            if it not in candidate.mutated:
                raise ViolationError("state", f"it does not update {it.name}, as the baseline does")
        for name in sorted(baseline.layouts.keys() | candidate.layouts.keys()):
            found, wanted = (run.layouts.get(name, "missing") for run in (candidate, baseline))
            if found != wanted:
                raise ViolationError("layout", f"{name} is {found}, but the baseline's is {wanted}")
        self._check_second_call(candidate)
        if baseline.has_drawn and not self._is_random:
            self._is_random = self._check_randomness(baseline.outputs, candidate.outputs)
        return baseline.outputs, candidate.outputs

    def _check_second_call(self, first: _Run) -> None:
        second = self._run("candidate").outputs
        reused = _same_memory(first.outputs, second)
        if reused := reused and reused - self._reused_by_baseline:
            raise ViolationError("reuse", f"two calls return {min(reused)} in the same memory")
        if (name := _first_difference(first.outputs, second)) is None:
            return
        del second
        if self._is_deterministic(name):
            detail = f"{name} differs between two calls on the same inputs"
            raise ViolationError("determinism", detail)

    @cached_property
    def _reused_by_baseline(self) -> set[str]:
        """These outputs, such as views of inputs, lie in the same memory in every call."""
        return _same_memory(self._run("baseline").outputs, self._run("baseline").outputs)

    def _is_deterministic(self, name: str) -> bool:
        """Atomic sums show their order on some inputs only, so one sighting holds for all."""
        if name not in self._unordered:
            runs = (checksum(self._run("baseline").outputs[name]) for _ in range(BASELINE_REPEATS))
            first = next(runs)
            if not all(torch.equal(first, other) for other in runs):
                self._unordered.add(name)
        return name not in self._unordered

    def _check_randomness(self, baseline: Outputs, candidate: Outputs) -> bool:
        """Return whether the baseline depends on the seed. If so, the candidate must too."""
        name = _first_difference(baseline, self._run("baseline", random_seed=1).outputs)
        if name is None:
            return False
        other = self._run("candidate", random_seed=1).outputs[name]
        if compare.identical(candidate[name], other) and self._is_deterministic(name):
            detail = f"{name} ignores the random seed, and the baseline's does not"
            raise ViolationError("randomness", detail)
        return True

    def _draw(self) -> None:
        if self._is_dirty:
            self._subject.draw(*self._drawn)
            self._checksums = [checksum(it.values) for it in self._subject.inputs]
        self._is_dirty = False

    def _run(self, arm: Arm, random_seed: int = 0) -> _Run:
        inputs = self._subject.inputs
        self._draw()
        rng.seed(self._drawn[1] + random_seed)
        seeded = rng.generator_state()
        outputs = self._subject.run(arm)
        device.synchronize()
        has_drawn = rng.generator_state() != seeded
        layouts = _describe_layouts(outputs, inputs)
        mutated = [
            it
            for it, before in zip(inputs, self._checksums, strict=True)
            if not torch.equal(before, checksum(it.values))
        ]
        self._is_dirty = bool(mutated)
        check_canaries(inputs, f"the {arm}")
        if mutated:  # the next draw would change outputs that are views of inputs
            outputs = {name: tensor.clone() for name, tensor in outputs.items()}
        outputs |= {it.name: it.shaped(it.values.clone()) for it in mutated}
        outputs = {name: _as_real(tensor) for name, tensor in outputs.items()}
        return _Run(outputs, layouts, mutated, has_drawn)

    def _reference(self, *, with_gradients: bool) -> Outputs:
        self._draw()
        subject, compute = self._subject, self._subject.reference
        if not with_gradients and isinstance(subject, SkipsBackward):
            compute = subject.forward_reference
        return {name: _as_real(t) for name, t in compute(self._mutated).items()}

    def _add_rounding_errors(self, baseline: Outputs) -> Outputs:
        """Return the baseline's outputs, each moved by a correct run's rounding error.

        Float64 cannot be given a compiled model's draws. So the baseline takes its place in the
        numeric rule, and these take the baseline's.
        """
        if not isinstance(self._subject, SharesRandomNumbers):
            raise NoFloat64Form("the two arms need not draw the same ones")
        self._draw()
        errors = self._subject.rounding_errors(self._mutated)
        return {name: _add_error(tensor, errors.get(name)) for name, tensor in baseline.items()}


def _largest_error(tensor: Tensor, reference: Tensor) -> float:
    return float((tensor - reference.double()).abs_().nan_to_num_(0, 0).max())


def _add_error(tensor: Tensor, error: Tensor | None) -> Tensor:
    if error is None or (error := _as_real(error)).shape != tensor.shape:
        return tensor
    return torch.empty_like(tensor).copy_(tensor + error.nan_to_num(0, 0, 0))


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _stack(tensors: Sequence[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    if len(present) < len(tensors):
        return None
    # Seeds on which the candidate was bitwise equal bring the baseline's dtype as a reference.
    widest = max((tensor.dtype for tensor in present), key=lambda dtype: dtype.itemsize)
    return torch.stack([tensor.to(device.current(), widest) for tensor in present])


def _same_memory(left: Outputs, right: Outputs) -> set[str]:
    both = [name for name in left if name in right and left[name].numel()]
    return {name for name in both if left[name].data_ptr() == right[name].data_ptr()}


def _first_difference(left: Outputs, right: Outputs) -> str | None:
    for name, tensor in left.items():
        other = right.get(name)
        if other is None or other.shape != tensor.shape or not compare.identical(tensor, other):
            return name
    return None


def _describe_layouts(outputs: Outputs, inputs: Sequence[Input]) -> dict[str, str]:
    owners = {it.values.data_ptr(): it.name for it in inputs}
    layouts = {}
    for name, tensor in outputs.items():
        if type(tensor) is not Tensor:  # a subclass could put its work off until it is read
            layouts[name] = f"a {type(tensor).__name__}"
            continue
        strides = [step for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
        owner = owners.setdefault(tensor.untyped_storage().data_ptr(), name)
        layouts[name] = f"{describe_shapes([tensor])} with strides {strides} on {tensor.device}"
        if owner != name and tensor.numel():
            layouts[name] += f", sharing memory with {owner}"
    return layouts
