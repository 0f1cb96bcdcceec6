"""A cheap look at whether a candidate's outputs are near the baseline's, on recorded inputs."""

from torch import Tensor

from kernelopt.engine.core.measurements import Screening, Violation
from kernelopt.engine.worker.errors import ViolationError, blame_user
from kernelopt.engine.worker.handwritten.replay import CallReplay
from kernelopt.engine.worker.measure import compare
from kernelopt.engine.worker.measure.examine import Arm
from kernelopt.engine.worker.measure.inputs import draw
from kernelopt.engine.worker.measure.inputs.storage import DRAWN_TYPES
from kernelopt.engine.worker.system.tensors import dtype_name


def compare_arms(bench: CallReplay) -> Screening:
    """It has no time yet."""
    try:
        if bench.expected[0] is not bench.arms["baseline"]:
            bench.expected = (bench.arms["baseline"], _sampled(warmed(bench), "baseline"))
        found = _sampled(warmed(bench), "candidate")
    except ViolationError as raised:
        return Screening({}, raised.violation, None)
    differences: dict[str, float] = {}
    for name, (dtype, expected) in bench.expected[1].items():
        if name not in found or found[name][1].shape != expected.shape:
            return Screening({}, Violation("layout", f"{name} is not as the baseline's"), None)
        differences[dtype] = max(differences.get(dtype, 0.0), distance(found[name][1], expected))
    return Screening(differences, None, None)


def warmed(bench: CallReplay) -> CallReplay:
    """An autotuner's first call is not like its others."""
    for arm in ("baseline", "candidate"):
        if (function := bench.arms[arm]) not in bench.warm:
            bench.draw(draw.RECORDED, 0)
            with blame_user(bench.root):
                bench.call(arm)
            bench.warm.append(function)
    return bench


def _sampled(bench: CallReplay, arm: Arm) -> dict[str, tuple[str, Tensor]]:
    bench.draw(draw.RECORDED, 0)
    tensors = bench.run(arm) | {it.name: it.values for it in bench.inputs}
    for it in bench.inputs:
        if not it.fenced.is_intact:
            raise ViolationError("bounds", f"it writes outside {it.name}")
    return {
        name: (dtype_name(tensor.dtype), compare.sample(tensor))
        for name, tensor in tensors.items()
        if tensor.dtype in DRAWN_TYPES
    }


def distance(found: Tensor, expected: Tensor) -> float:
    """Relative rms, over the places where `expected` is finite."""
    places = expected.isfinite()
    if not bool(found[places].isfinite().all()):
        return float("inf")
    return compare.rms(found[places] - expected[places]) / (compare.rms(expected) or 1.0)
